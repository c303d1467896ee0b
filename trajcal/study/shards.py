"""Shards: ranges of consecutive user numbers that are stored and processed together."""

USERS_PER_SHARD = 2_048


def compute_shard_bounds(user_count: int) -> list[int]:
    """Return the first user number of each shard, followed by the user count. A user's shard never changes.

    Args:
        user_count: Number of users. There is always at least one shard.
    """
    return [*range(0, max(user_count, 1), USERS_PER_SHARD), max(user_count, 1)]


def get_shard_name(table: str, shard: int) -> str:
    """Return a shard's path relative to its artifact, without a suffix.

    Args:
        table: Table name.
        shard: Shard index.
    """
    return f"{table}/{shard:05d}"
