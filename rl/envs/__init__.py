"""The text environment protocol and the built-in environments."""
