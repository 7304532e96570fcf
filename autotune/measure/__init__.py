"""Timers, the profiler and the monitors, and the records that they produce."""
