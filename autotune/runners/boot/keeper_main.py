"""Starts the keeper. Run by path, so that a user's `queue.py` cannot shadow what it imports."""

import sys

from autotune.runners.keeper import main

sys.exit(main(sys.argv[1]))
