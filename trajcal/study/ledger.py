"""The study's SQLite database, which holds its mutable state: review ratings and jobs."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from trajcal.base.errors import StudyError
from trajcal.study.study import Study

LEDGER_FILE = "ledger.sqlite"
_SCHEMA_SQL = """
PRAGMA trusted_schema = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS ratings (
    round TEXT, reviewer TEXT, item INTEGER, rating INTEGER, time TEXT, PRIMARY KEY (round, reviewer, item));
CREATE TABLE IF NOT EXISTS jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT, calls TEXT, state TEXT, finished INTEGER, stage TEXT,
    done REAL, stage_started REAL, figures TEXT, message TEXT, created REAL);
"""


@contextmanager
def open_ledger(study: Study) -> Iterator[sqlite3.Connection]:
    """Yield a connection for one transaction, committed on exit. Concurrent writers wait for up to 30 seconds.

    Args:
        study: Existing study. Its ledger is created on first use.
    """
    if not study.exists:
        raise StudyError(f"There is no study at {study.path}.")
    try:
        with closing(sqlite3.connect(study.path / LEDGER_FILE, timeout=30)) as database:
            database.row_factory = sqlite3.Row
            database.executescript(_SCHEMA_SQL)
            with database:
                yield database
    except sqlite3.DatabaseError as error:
        raise StudyError(f"The study's ledger.sqlite cannot be used: {error}.") from error
