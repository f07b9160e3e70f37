"""The dashboard's metrics."""
