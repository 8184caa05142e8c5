"""Tabular formats: Parquet, NumPy archives, CSV and DataFrames."""
