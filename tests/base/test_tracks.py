import numpy as np
import pandas as pd
import pytest

from trajcal.base.tracks import Tracks, align_batches, iter_user_batches
from trajcal.study.tables import read_batches, write_table


def make_random_parts(seed):
    rng = np.random.default_rng(seed)
    users = [np.sort(rng.integers(0, 12, size)).astype(np.int32) for size in rng.integers(0, 40, 4)]
    return [Tracks({"user": user, "row": 100 * part + np.arange(len(user))}) for part, user in enumerate(users)]


@pytest.mark.parametrize("seed", range(20))
def test_a_merge_is_a_stable_sort_by_user(seed):
    parts = make_random_parts(seed)
    expected = pd.DataFrame(Tracks.concatenate_parts(parts).columns).sort_values(
        "user", kind="stable", ignore_index=True
    )
    pd.testing.assert_frame_equal(pd.DataFrame(Tracks.merge_parts(parts).columns), expected)


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_every_row_once_and_never_split_a_user(seed, monkeypatch):
    monkeypatch.setattr("trajcal.base.tracks._ROWS_PER_BATCH", 15)
    parts = make_random_parts(seed)
    batches = [Tracks.merge_parts(batch) for batch in iter_user_batches(parts)]
    assert len(batches) > 1 and all(len(batch) for batch in batches)
    assert Tracks.concatenate_parts(batches)["row"].tolist() == Tracks.merge_parts(parts)["row"].tolist()
    assert sum(len(batch.users) for batch in batches) == len(Tracks.merge_parts(parts).users)


@pytest.mark.parametrize("seed", range(20))
def test_other_tracks_align_with_batches_read_from_a_file(seed, monkeypatch, tmp_path):
    monkeypatch.setattr("trajcal.study.tables._ROWS_PER_READ", 5)
    stored, *others = parts = make_random_parts(seed)
    write_table(tmp_path / "rows.parquet", stored.to_table())
    batches = [Tracks.merge_parts(batch) for batch in align_batches(read_batches(tmp_path / "rows.parquet"), others)]
    assert len(batches) > 1 or len(stored) < 15
    assert Tracks.concatenate_parts(batches)["row"].tolist() == Tracks.merge_parts(parts)["row"].tolist()
    assert sum(len(batch.users) for batch in batches) == len(Tracks.merge_parts(parts).users)
