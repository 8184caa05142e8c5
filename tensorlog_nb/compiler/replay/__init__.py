"""Measuring decisions by recompiling a log's recorded command."""
