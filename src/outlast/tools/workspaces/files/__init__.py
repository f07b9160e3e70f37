"""Reading, searching and writing a workspace's files."""
