"""What runs inside a host: beside the config's factories, or beside an unmodified script."""
