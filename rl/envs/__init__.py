"""The two environment protocols and the built-in environments."""
