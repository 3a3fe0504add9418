"""A run: its folder, its devices and how it stops."""
