"""Incidents: spans of time in which the feed lacks records, and user ids that rotate."""
