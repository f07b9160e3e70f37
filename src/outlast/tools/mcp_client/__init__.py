"""An MCP client, built on the official SDK, that exposes a server's tools to an agent."""
