"""`code_mode`: tools that the model calls from a Python program."""
