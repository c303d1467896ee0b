"""Parsing and validation of operators' record files and tower tables."""
