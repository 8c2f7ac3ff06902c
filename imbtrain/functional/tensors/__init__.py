"""Checks, indexing and allocation that the other functions share."""
