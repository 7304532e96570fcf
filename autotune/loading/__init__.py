"""Build, start and hook DataLoaders, and look inside their datasets and batches."""
