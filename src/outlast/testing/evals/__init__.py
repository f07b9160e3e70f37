"""Evaluating an agent on a set of cases."""
