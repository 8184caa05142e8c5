"""Recording logs from Python: `tl.Writer` and `tl.watch`."""
