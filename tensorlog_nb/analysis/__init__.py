"""Analyses of a log, computed chunk by chunk and returned as plain data."""
