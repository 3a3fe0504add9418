"""Where a config's values come from."""
