"""Web tools, which all follow the address policy."""
