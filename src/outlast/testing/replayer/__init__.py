"""Replaying an exported run through the real agent loop."""
