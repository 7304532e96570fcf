"""Keep a script from changing the user's files during a search. docs/files.md describes the layers.

The kernel refuses every change outside a few folders: `landlock.py` and `traps.py`.
The script's writes succeed somewhere else: `overlays.py`, or without those `mirror.py` and `redirect.py`.
The driver makes a plan in `planner.py`. The supervisor follows it in `sandbox.py`, and the script in `inside.py`.
"""
