"""Formatting of numbers in messages."""


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 user" and "2,048 users".

    Args:
        count: Number of items.
        noun: Singular noun whose plural ends in "s".
    """
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
