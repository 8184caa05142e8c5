"""Capturing and replaying the decisions of a stock compiler."""
