"""Tools that each query one data source."""
