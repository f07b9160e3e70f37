"""Command execution.

A supervisor process starts the commands, and kills them all when Outlast exits.
"""
