"""Checks, by behaviour, that a setting leaves the data as it is."""
