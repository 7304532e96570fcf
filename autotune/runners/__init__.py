"""Running the user's code apart from the search."""
