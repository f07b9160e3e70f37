"""Schedules: their definition, their stored state, and the scheduler that starts their runs."""
