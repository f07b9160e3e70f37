"""The ReAct protocol, for models without native tool calling."""
