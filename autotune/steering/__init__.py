"""Follow a real run, and tune its loaders while it trains."""
