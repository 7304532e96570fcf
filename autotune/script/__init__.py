"""Working inside an unmodified training script."""
