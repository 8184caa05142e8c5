"""Renderers for logs, observations and analysis results."""
