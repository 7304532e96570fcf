"""Prints the names of the guard's layers that work here. Trying a layer cannot be undone, hence the process."""

import sys

from autotune.runners.guard.probe import working_layers

print(*working_layers(sys.argv[1]))
