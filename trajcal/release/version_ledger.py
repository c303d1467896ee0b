"""The ledger of the versions of each day's counts that each recipient has. It holds no personal data."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count

from trajcal.base.errors import InputError
from trajcal.base.files import write_atomically
from trajcal.study import Study, locks

LEDGER_FILENAME = "versions.json"
type VersionNumbers = dict[str, dict[str, int]]  # by ISO date and version id


@dataclass(frozen=True)
class VersionLedger:
    """One recipient's versions of one table. No two versions of a day have the same number."""

    numbers: VersionNumbers

    def find_version_number(self, version_id: str, days: Sequence[str]) -> int:
        """Return the number of a recorded version, or else the lowest number that is unused on all its days.

        Args:
            version_id: Hash of what defines the version.
            days: ISO dates that it covers.
        """
        recorded = [self.numbers.get(day, {}) for day in days]
        if recorded and version_id in recorded[0]:
            return recorded[0][version_id]
        used_numbers = {number for numbers in recorded for number in numbers.values()}
        return next(number for number in count(1) if number not in used_numbers)

    def add_version(self, version_id: str, days: Sequence[str], number: int) -> None:
        """Record that the recipient has a version.

        Args:
            version_id: Hash of what defines the version.
            days: ISO dates that it covers.
            number: Output of `find_version_number`.
        """
        for day in days:
            self.numbers.setdefault(day, {})[version_id] = number


@contextmanager
def open_version_ledger(study: Study, recipient: str | None, table_name: str, *, save: bool) -> Iterator[VersionLedger]:
    """Open one recipient's versions of one table.

    Args:
        study: Study that stores the ledger.
        recipient: Name, compared without case or extra spaces. All releases without one count as one recipient.
        table_name: Name of the count table.
        save: Whether to store the versions added in the block. Other saving callers then wait for it.
    """
    path = study.path / LEDGER_FILENAME
    with locks.acquire_lock(study.path, "versions") if save else nullcontext():
        recipients = _read_ledger_file(study)
        name = " ".join((recipient or "").casefold().split())
        yield VersionLedger(recipients.setdefault(name, {}).setdefault(table_name, {}))
        if save:
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(recipients), "utf-8")


def count_versions(study: Study, recipient: str | None, table_name: str) -> int:
    """Return the largest number of versions of one day of a table that a recipient has.

    Args:
        study: Study that stores the ledger.
        recipient: Name, or None for the releases without one.
        table_name: Name of the count table.
    """
    with open_version_ledger(study, recipient, table_name, save=False) as ledger:
        return max(map(len, ledger.numbers.values()), default=0)


def _read_ledger_file(study: Study) -> dict[str, dict[str, VersionNumbers]]:
    """Read the version numbers by recipient and table. The name of the unnamed recipient is empty."""
    path = study.path / LEDGER_FILENAME
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(
            f"{path} is damaged, so it is unknown what each recipient has. Restore it from a backup, or delete it to "
            "treat all recipients as new."
        ) from error
