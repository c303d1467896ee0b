"""A study's secret keys, which are never exported."""

import secrets
from typing import Literal

from trajcal.base.files import write_atomically
from trajcal.study import locks
from trajcal.study.study import Study

SecretName = Literal["noise", "pseudonyms"]


def get_secret_key(study: Study, name: SecretName) -> bytes:
    """Return a 32-byte secret key, generating it on first use.

    Args:
        study: Study that stores the key.
        name: Purpose of the key.
    """
    path = study.path / f"{name}.key"
    if not path.exists():
        with locks.acquire_lock(study.path, "keys"):
            if not path.exists():
                rotate_secret_key(study, name)
    return path.read_bytes()


def rotate_secret_key(study: Study, name: SecretName) -> None:
    """Replace a secret key with 32 random bytes, in a file that only its owner can read.

    Args:
        study: Study that stores the key.
        name: Purpose of the key.
    """
    with write_atomically(study.path / f"{name}.key") as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_bytes(secrets.token_bytes(32))
