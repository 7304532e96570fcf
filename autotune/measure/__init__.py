"""Feed a training loop, and measure it: all that runs beside the user's code, whatever started it."""
