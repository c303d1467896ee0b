"""Oscillation removal and position estimation for tower records."""
