"""Commits and branches in the user's repository, which commands can only read."""
