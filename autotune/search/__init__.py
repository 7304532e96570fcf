"""Choosing trials and judging them. Only `session` and `records` touch a clock, a process or a file."""
