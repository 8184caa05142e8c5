"""Renderers for tensors and trees of tensors."""
