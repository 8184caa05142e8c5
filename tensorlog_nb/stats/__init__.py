"""Exact summaries, quantiles and histograms of a log's columns, which merge across chunks."""
