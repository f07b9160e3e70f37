"""An agent's working directory: file tools, a sandboxed shell, and snapshots for undo."""
