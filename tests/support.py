"""Helpers that several test files share."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from trajcal.base.clock import MINUTE_US
from trajcal.base.tracks import Tracks

ROOT = Path(__file__).parent.parent
TIMEZONE = "Asia/Shanghai"
MONDAY_US = pd.Timestamp("2024-03-04").value // 1_000
TINY_NETWORK_OPTIONS = {"width": 16, "place_width": 8, "time_width": 4, "device": "cpu"}
CLI_COMMAND = [sys.executable, "-m", "trajcal.cli"]


def make_tracks(*sequences, minutes=30):
    """Build tracks from one string per user, such as "AABA", with one letter per record that names its site.

    `minutes` is the interval between records, or each record's time.
    """
    user = np.repeat(np.arange(len(sequences), dtype=np.int32), [len(letters) for letters in sequences])
    elapsed_minutes = np.concatenate(
        [np.arange(len(letters)) * minutes if np.isscalar(minutes) else minutes for letters in sequences]
    )
    site = np.array([ord(letter) - ord("A") for letter in "".join(sequences)], np.int32)
    return Tracks({"user": user, "time": MONDAY_US + (elapsed_minutes * MINUTE_US).astype(np.int64), "site": site})


def format_sites(sites):
    return "".join(chr(ord("A") + site) for site in sites)


def run_cli(*arguments, **options):
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def hash_directory(directory):
    """Return the SHA-256 of every file under a directory, except lock files."""
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def find_by_label(widgets, label):
    return next(widget for widget in widgets if widget.label == label)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


TOWERS = pd.DataFrame({"tower_id": list("ABC"), "lon": [120.10, 120.13, 120.16], "lat": [30.20, 30.23, 30.20]})


def make_day_records(date, users=("ann", "bo", "cy")):
    """Make hourly records for each user: at tower B from 09:00 to 17:00, and otherwise at tower A."""
    times = pd.date_range(date, periods=24, freq="h")
    towers = np.where((times.hour >= 9) & (times.hour < 17), "B", "A")
    return pd.concat(pd.DataFrame({"user_id": user, "time": times, "tower_id": towers}) for user in users)


def capture_crash_states(study_path, action, monkeypatch):
    """Run `action`, and return a copy of the study from before each rename and deletion, as a kill would leave it."""
    copies = []

    def wrap_with_copy(function):
        def copy_then_call(*arguments, **options):
            exists = function.__name__ != "unlink" or options or os.path.lexists(arguments[0])
            if exists and not str(arguments[0]).endswith(".lock"):
                copies.append(study_path.with_name(f"killed-{len(copies)}"))
                shutil.copytree(study_path, copies[-1], ignore=shutil.ignore_patterns("locks"))
            return function(*arguments, **options)

        return copy_then_call

    with monkeypatch.context() as patch:
        patch.setenv("TRAJCAL_THREADS", "1")
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, wrap_with_copy(getattr(os, name)))
        action()
    return copies
