"""The command sandbox. `self_test.get_sandbox_status` reports whether it works on this machine."""
