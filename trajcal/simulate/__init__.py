"""Simulator of a city and its mobile network, with ground truth."""
