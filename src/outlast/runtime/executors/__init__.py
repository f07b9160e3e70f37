"""The I/O of the agent loop. Each module has a protocol and its default implementation."""
