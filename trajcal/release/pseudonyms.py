"""Pseudonyms that differ by recipient, so that two recipients cannot join their tables by id."""

import hashlib
import unicodedata

import pandas as pd

from trajcal.base.errors import InputError
from trajcal.base.hashing import hash_user_id
from trajcal.study import Study
from trajcal.study.secrets import get_secret_key


def derive_recipient_key(study: Study, recipient: str) -> str:
    """Derive the hexadecimal key of a recipient's pseudonyms, which is the same for every table and day.

    Args:
        study: Study that holds the master key.
        recipient: Recipient's name. Case and spacing are ignored.
    """
    name = " ".join(unicodedata.normalize("NFKC", recipient).casefold().split())
    if not name:
        raise InputError(f"--recipient {recipient!r} is blank. Give the recipient's name.")
    return hashlib.blake2b(name.encode(), key=get_secret_key(study, "pseudonyms"), digest_size=32).hexdigest()


def replace_ids_with_pseudonyms(table: pd.DataFrame, key: str) -> pd.DataFrame:
    """Replace `user_id` by a keyed hash and sort by it, so that the row order discloses nothing about the ids.

    Args:
        table: Rows with `user_id`.
        key: Output of `derive_recipient_key`.
    """
    id_index, ids = pd.factorize(table["user_id"])
    pseudonyms = pd.array([f"p{hash_user_id(key, user_id)}" for user_id in ids], dtype="str")
    renamed = table.assign(user_id=pseudonyms.take(id_index, allow_fill=True))
    return renamed.sort_values("user_id", kind="stable", ignore_index=True)
