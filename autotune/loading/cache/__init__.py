"""The cache: calls of loading whose results are kept in memory, for all workers and ranks of a node.

A *place* is a function whose calls may be kept: a library's reader, a function or method of the user's, the start of a
chain of transforms, or `__getitem__` itself. `loader_cache.py` wraps the places while a batch loads, and `calls.py`
decides on each call.
"""
