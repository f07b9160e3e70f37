"""Address policy, URL validation, connections and proxies."""
