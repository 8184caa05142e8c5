"""The framework-free part of `tl.watch`: steps, sampling, fault localization and the log."""
