"""The frames that other libraries accept, checked with those libraries."""

import pytest

import trajcal
from trajcal import InputError

pytestmark = pytest.mark.filterwarnings("ignore")  # raised by the third-party libraries


def load_table(study, table_name, layout):
    return trajcal.table(study, table_name, individual=True, layout=layout)


def test_trackintel_accepts_records_stays_and_trips(town):
    import trackintel

    fixes = trackintel.Positionfixes(load_table(town, "records", "trackintel"))
    stays = trackintel.Staypoints(load_table(town, "stays", "trackintel"))
    trips = trackintel.Trips(load_table(town, "trips", "trackintel"))
    assert fixes.index.is_unique and stays.index.is_unique
    assert stays.loc[trips["origin_staypoint_id"], "finished_at"].tolist() == trips["started_at"].tolist()
    assert stays.loc[trips["destination_staypoint_id"], "started_at"].tolist() == trips["finished_at"].tolist()
    _, locations = stays.query("user_id == 'loner'").generate_locations()
    assert sorted(locations["center"].x.round(2)) == [11.15, 11.25]


def test_movingpandas_accepts_records(town):
    import movingpandas

    records = load_table(town, "records", "movingpandas").query("user_id == 'loner'")
    (trajectory,) = movingpandas.TrajectoryCollection(records, "traj_id", t="t")
    assert trajectory.get_length() == pytest.approx(6 * 7_453, rel=0.01)


def test_scikit_mobility_layout_has_its_column_names(town):
    assert {"uid", "datetime", "leaving_datetime", "lat", "lng"} <= set(load_table(town, "stays", "scikit-mobility"))
    assert {"origin", "destination", "flow"} <= set(trajcal.table(town, "flows", layout="scikit-mobility"))
    with pytest.raises(InputError, match="records, stays, trips"):
        load_table(town, "users", "trackintel")
