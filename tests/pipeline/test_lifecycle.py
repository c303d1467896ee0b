"""Random sequences of commands keep a study's settings, and leave it equal to a fresh study of the same records."""

import errno
import os
import random
import shutil

import pandas as pd
import pytest

import trajcal
from tests.people.town import TIMEZONE, TOWERS, USERS, ZONES, make_town_records
from tests.release.test_deletion import read_stored_user_ids
from tests.support import make_day_records
from trajcal.base.errors import DiskFullError
from trajcal.cleaning.steps import CLEAN

SEED_COUNT = int(os.environ.get("LIFECYCLE_SEEDS", "1"))
CENSUS = pd.DataFrame({"block_id": ["west", "centre"], "residents": [3_000, 2_000]})
OPERATIONS = ("import", "update", "remove", "erase", "retain", "timezone", "split", "prune", "export")


def configure_study(path):
    trajcal.build_blocks(path, zones=ZONES, zone_id="name")
    trajcal.clean(path, method="rules")
    trajcal.count_people(path, census=CENSUS, hidden_trips=False)


class StudyModel:
    """Applies each operation to a study, and to the records and settings that the study is expected to have."""

    def __init__(self, directory, seed):
        self.directory, self.path, self.rng = directory, directory / "study", random.Random(seed)
        self.dates = iter(pd.date_range("2024-03-04", periods=19).strftime("%Y-%m-%d"))
        self.timezone, self.files, self.erased_ids, self.test_from = TIMEZONE, {}, set(), None
        trajcal.import_records(self.path, [self.write_day() for _ in range(5)], towers=TOWERS, timezone=TIMEZONE)
        trajcal.find_incidents(self.path, add="outage", towers="E", start="2024-03-04 02:00", end="2024-03-04 03:00")
        configure_study(self.path)
        trajcal.count_records(self.path)
        trajcal.train(self.path, model="stay")
        trajcal.predict(self.path)

    def write_day(self):
        date = next(self.dates)
        self.files[date] = make_town_records([date], USERS).iloc[::3]
        self.files[date].to_csv(self.directory / f"{date}.csv", index=False)
        return self.directory / f"{date}.csv"

    def apply_operation(self, name):
        dates = sorted(self.files)
        can_delete_day = len(dates) > 3
        match name:
            case "import":
                trajcal.import_records(self.path, self.write_day())
            case "update":
                trajcal.update(self.path, self.write_day())
            case "remove" if can_delete_day and dates[-1] != self.test_from:
                del self.files[dates[-1]]
                trajcal.remove(self.path, f"{dates[-1]}.csv")
            case "erase":
                self.erased_ids.add(user_id := self.rng.choice(USERS)[0])
                trajcal.erase(self.path, user_id)
            case "retain" if can_delete_day and (self.test_from is None or dates[2] < self.test_from):
                del self.files[dates[0]]
                trajcal.retain(self.path, before=dates[1])
            case "timezone":
                self.timezone = self.rng.choice(sorted({TIMEZONE, "Asia/Tokyo", "Europe/London"} - {self.timezone}))
                trajcal.change_timezone(self.path, self.timezone)
            case "split":
                self.test_from = dates[-1]
                trajcal.split(self.path, test_from=self.test_from)
            case "prune":
                trajcal.prune(self.path)
            case "export":
                trajcal.export(self.path, "population", self.directory / "population.csv")

    def check_invariants(self):
        settings = trajcal.Study(self.path).manifest["settings"]
        assert (settings["clean"]["method"], settings["run"]["model"]) == ("rules", "stay")
        assert settings["split"]["test_from"] == self.test_from and not settings["people"]["hidden_trips"]
        assert len(settings["incidents"]["added"]) == 1
        assert not self.erased_ids & read_stored_user_ids(self.path)

    def check_against_fresh_study(self):
        updated, fresh = self.directory / "updated", self.directory / "fresh"
        shutil.copytree(self.path, updated)  # a copy, so that the next operation meets stale and deleted results
        trajcal.update(updated)
        assert trajcal.Study(updated).get_selected("next").summary["run"]
        assert not any(row["state"] == "deleted" for row in trajcal.status(updated)["results"])
        records = pd.concat(self.files.values()).query("user_id not in @self.erased_ids")
        trajcal.import_records(fresh, records, towers=TOWERS, timezone=self.timezone)
        configure_study(fresh)
        for name in ("records", "trips", "population", "flows"):
            actual, expected = (trajcal.table(path, name, individual=True) for path in (updated, fresh))
            if "user_id" in actual:
                columns = [column for column in ("user_id", "time", "clean_tower_id") if column in actual]
                actual, expected = (
                    rows[columns].sort_values(columns, ignore_index=True) for rows in (actual, expected)
                )
                pd.testing.assert_frame_equal(actual, expected)
            else:  # sampled departure times depend on user numbers, which an erasure does not reassign
                column = "people" if name == "population" else "trips"
                assert actual[column].sum() == pytest.approx(expected[column].sum(), rel=1e-3)
        shutil.rmtree(updated)
        shutil.rmtree(fresh)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_command_sequences_match_a_fresh_study(tmp_path, seed):
    model = StudyModel(tmp_path, seed)
    for index, name in enumerate(model.rng.sample(OPERATIONS, len(OPERATIONS))):
        print(name)  # shown on failure
        model.apply_operation(name)
        model.check_invariants()
        if index % 3 == 2:
            model.check_against_fresh_study()


def test_status_and_prune_run_while_an_erasure_awaits_disk_space(village, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("trajcal.release.deletion.write_table", raise_disk_full)
        with pytest.raises(DiskFullError):
            trajcal.erase(village, "bo")
        assert trajcal.status(village)["has_pending_deletion"]
        trajcal.prune(village)
    assert not trajcal.status(village)["has_pending_deletion"]
    assert read_stored_user_ids(village.path) == {"ann", "cy"}


def test_returning_to_a_split_restores_its_cleaning(village):
    trajcal.update(village, pd.concat(map(make_day_records, pd.date_range("2024-03-06", periods=4))))
    cleanings = []
    for test_from in ("2024-03-09", "2024-03-07", "2024-03-09"):
        trajcal.split(village, test_from=test_from)
        cleanings.append(CLEAN.get_current(village).load_parent("network").summary["days"])
    assert cleanings[0] == cleanings[2] != cleanings[1]
