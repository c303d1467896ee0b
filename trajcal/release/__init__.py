"""Exports, reports, erasure and retention."""
