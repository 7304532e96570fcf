"""The loaders of a real training run, live or tuned by a profile: their feed, and what keeps their data right."""
