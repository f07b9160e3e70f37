"""The chat, the dashboard and the HTTP API."""

from outlast.server.app import create_app
from outlast.server.caller import Caller

__all__ = ["Caller", "create_app"]
