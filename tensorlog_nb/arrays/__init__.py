"""Tensors, trees of tensors and their summaries, independent of any log."""
