"""What is mended in training, so that workers give what the untuned loader gave."""
