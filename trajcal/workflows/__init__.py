"""Commands that operate on a study as a whole or run several steps."""
