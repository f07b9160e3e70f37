"""The model that Outlast downloads and runs itself."""
