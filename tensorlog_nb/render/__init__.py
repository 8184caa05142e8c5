"""Rendering. A renderer converts a result to `elements`, which `html` and `text` serialize."""
