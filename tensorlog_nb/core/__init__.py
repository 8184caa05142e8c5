"""The format-independent model of a log: its index, metadata, views and observations."""
