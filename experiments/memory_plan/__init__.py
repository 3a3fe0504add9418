"""`esopt plan`."""
