"""Blind review of samples by people."""
