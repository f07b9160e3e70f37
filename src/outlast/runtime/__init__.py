"""The driver, and the handles through which callers start, watch and control runs."""
