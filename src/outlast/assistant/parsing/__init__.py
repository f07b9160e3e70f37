"""Parsers of the structure of requests, answers and commands, in any human language."""
