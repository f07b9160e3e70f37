"""Driving runs through Temporal. Import nothing here: `temporalio` is optional."""
