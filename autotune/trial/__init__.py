"""Running trials: the host and its feed, and the supervisor that owns them."""
