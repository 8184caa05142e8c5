"""Loading and saving logs: format detection, corpora and refresh."""
