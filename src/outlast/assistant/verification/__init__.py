"""The self-check, which compares an answer with the journal of its task."""
