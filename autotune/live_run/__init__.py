"""Time a real training run, and tune its loaders while it trains."""
