"""`tl.compare`: scores, divergence and drift between runs."""
