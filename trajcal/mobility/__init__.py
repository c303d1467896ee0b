"""Stays, trips, homes and half-hour slots, from cleaned records."""
