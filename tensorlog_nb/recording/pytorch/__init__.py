"""The PyTorch backend of `tl.watch`. It is imported only when a model is watched."""
