"""The AG-UI and AI SDK endpoints.

Each protocol's module parses a request into a `TurnRequest` and encodes the response. `threads`
applies the request to the journal, and `turn_stream` reads the turn's events for the encoder.
"""
