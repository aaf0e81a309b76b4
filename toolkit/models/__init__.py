"""The built-in networks, the external model sources, and loading of their weights."""
