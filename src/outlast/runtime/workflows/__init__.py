"""Workflows: runs whose next action comes from a function that is replayed from the journal."""
