"""The state of a run, and the selection of its next action. No module here performs I/O."""
