"""The per-machine profile: the machine, a loader's identity, and finding, building and writing a profile."""
