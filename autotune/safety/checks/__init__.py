"""Checks that read a dataset in real workers, to see whether other settings would change its data."""
