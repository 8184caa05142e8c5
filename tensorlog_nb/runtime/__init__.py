"""Executes work on local threads or Dask workers, with a progress bar."""
