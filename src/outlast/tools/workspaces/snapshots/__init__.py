"""Snapshots of a workspace before and after each call that can change files."""

from outlast.tools.workspaces.snapshots.tracker import Change, Tracker

__all__ = ["Change", "Tracker"]
