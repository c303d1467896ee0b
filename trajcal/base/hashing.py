"""Hashes of users: keyed hashes of ids, and the per-user keys that seed disclosure control noise."""

import hashlib

import numpy as np


def hash_user_id(key: str, user_id: str) -> str:
    """Return the keyed BLAKE2b hash of a user id as 32 hexadecimal digits. It cannot be computed without `key`.

    Args:
        key: Secret key in hexadecimal.
        user_id: The operator's id of the user.
    """
    return hashlib.blake2b(user_id.encode(), key=bytes.fromhex(key), digest_size=16).hexdigest()


def hash_splitmix64(values: np.ndarray) -> np.ndarray:
    """Hash integers with SplitMix64. The hash is deterministic and not cryptographic.

    Args:
        values: Integers, of any shape.

    Returns:
        The upper 32 bits of each hash, as int64.
    """
    state = np.asarray(values).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return (state >> np.uint64(32)).astype(np.int64)


def compute_user_keys(users: np.ndarray) -> np.ndarray:
    """Compute a pseudo-random key for each user.

    The stored `cell_key` of a row of counts is the sum of the keys of its distinct users, so it is additive across
    shards and identifies the row's set of users.

    Args:
        users: User numbers, shape (n,).
    """
    return hash_splitmix64(users)
