"""Killing a run at a chosen point, for the crash test."""
