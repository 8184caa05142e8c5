"""Capturing every compile of a project."""
