"""A search from start to profile: the one place where decisions meet processes, files and the clock."""
