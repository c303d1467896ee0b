"""Quality scores of users' records, and the selection of reliable test data."""
