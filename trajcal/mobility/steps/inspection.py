"""Queries for one user's records and diary, with the reason for each cleaning decision."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from trajcal.base.clock import DAY_US, MINUTE_US, SECOND_US, to_wall_time
from trajcal.base.errors import InputError
from trajcal.base.projection import Projection
from trajcal.base.tracks import Tracks
from trajcal.blocks.steps import BlocksSummary
from trajcal.cleaning.corrections import REASONS, explain_reason
from trajcal.cleaning.steps import CLEAN, NETWORK
from trajcal.ingest.steps import TOWERS, RecordsSummary
from trajcal.ingest.steps.reading import get_projection, read_site_blocks
from trajcal.mobility.diaries import Diaries, build_diaries
from trajcal.mobility.frames import format_gaps, format_stays, format_trips, format_users
from trajcal.mobility.steps import DiariesSummary
from trajcal.mobility.steps.diaries import DiaryBuilder
from trajcal.mobility.steps.slots import load_block_lookup
from trajcal.study import Artifact

MINUTES_PER_DAY = 1_440


@dataclass(frozen=True)
class UserTrack:
    """Records with local `day` and `minute` columns, and positions in degrees."""

    records: pd.DataFrame


@dataclass(frozen=True)
class UserDiary:
    """One user's records and diary. Positions are in degrees, and times in local minutes since 1970."""

    records: pd.DataFrame  # as in `UserTrack`, plus the stay's `purpose` and an explanation in `why`
    stays: pd.DataFrame
    trips: pd.DataFrame
    gaps: pd.DataFrame
    profile: pd.Series

    def select_interval(self, day: int, first_minute: float = 0, last_minute: float = MINUTES_PER_DAY) -> UserDiary:
        """Return the records, stays, trips and gaps that overlap an interval. No row is clipped.

        Args:
            day: Local day number since 1970.
            first_minute, last_minute: Half-open interval, in minutes after local midnight.
        """
        start = day * MINUTES_PER_DAY + first_minute
        end = day * MINUTES_PER_DAY + last_minute
        return replace(
            self,
            records=self.records[self.records["time"].between(start, end, inclusive="left")],
            stays=self.stays[(self.stays["time"] < end) & (self.stays["end"] >= start)],
            trips=self.trips[(self.trips["time"] < end) & (self.trips["end"] >= start)],
            gaps=self.gaps[(self.gaps["time"] < end) & (self.gaps["end"] > start)],
        )


def load_user_track(artifact: Artifact[Any], sites: pd.DataFrame, timezone: str, user: int) -> UserTrack:
    """Load one user's cleaned records.

    Args:
        artifact: Cleaned records, or an artifact derived from them.
        sites: Site table with lon, lat, x and y.
        timezone: IANA name of the local time zone.
        user: User number.
    """
    tracks = _read_cleaned_records(artifact, user)
    return UserTrack(_format_records(tracks, sites, get_projection(TOWERS.find_ancestor(artifact)), timezone))


def load_user_diary(
    diaries: Artifact[DiariesSummary], sites: pd.DataFrame, user: int, builder: DiaryBuilder | None = None
) -> UserDiary:
    """Load one user's diary, or rebuild it with other settings.

    Args:
        diaries: Artifact of the diaries step.
        sites: Site table with lon, lat, x and y.
        user: User number.
        builder: If given, cleans the records and builds the diary again, without storing anything.
    """
    timezone = diaries.metadata["timezone"]
    projection = get_projection(TOWERS.find_ancestor(diaries))
    tracks = _read_cleaned_records(diaries, user)
    if builder:
        tracks = builder.clean_raw_tracks(tracks)
        diary = build_diaries(tracks, builder.model, builder.period)
    else:
        diary = Diaries(*(diaries.read_user_tracks(name, user) for name in Diaries._fields))
    stays = _to_local_minutes(pd.DataFrame(format_stays(diary.stays, projection, timezone)))
    trips = _to_local_minutes(pd.DataFrame(format_trips(diary.trips, projection, timezone)))
    gaps = _to_local_minutes(pd.DataFrame(format_gaps(diary.gaps, timezone)))

    records = _format_records(tracks, sites, projection, timezone)
    stay_index = np.maximum(diary.stays["first_seen"].searchsorted(tracks["time"], "right") - 1, 0)
    is_in_stay = (diary.stays["first_seen"][stay_index] <= tracks["time"]) & (
        tracks["time"] <= diary.stays["last_seen"][stay_index]
    )
    records["purpose"] = np.where(
        is_in_stay & (tracks["place"] >= 0) & (diary.stays["place"][stay_index] >= 0),
        stays["purpose"].to_numpy()[stay_index],
        "",
    )
    records["why"] = list(map(explain_reason, records["reason"], records["purpose"], strict=False))
    return UserDiary(records, stays, trips, gaps, pd.DataFrame(format_users(diary.users, projection)).iloc[0])


def load_antennas(artifact: Artifact[Any]) -> pd.DataFrame:
    """Load each tower's id, coordinates, azimuth and beam width (imported or estimated), and approximate range
    `reach_m`.

    Args:
        artifact: Any artifact derived from the network model.
    """
    network = NETWORK.find_ancestor(artifact)
    antennas = network.read_frame("cells")
    spacing = network.read_table("sites")["spacing"].to_numpy()[antennas["site"]]
    towers = TOWERS.find_ancestor(artifact).read_frame("towers", ["tower_id", "lon", "lat"])
    reach_m = np.fmin(0.8 * spacing * np.sqrt(antennas["overreach"]), antennas["range_m"])
    return towers.assign(azimuth=antennas["azimuth"], beam_width=antennas["beam_width"], reach_m=reach_m)


def find_home_blocks(users: pd.DataFrame, blocks: Artifact[BlocksSummary]) -> np.ndarray:
    """Return the block index of each user's home, or -1 if the home is unknown.

    Args:
        users: The `users` table of the diaries step.
        blocks: Artifact of the blocks step.
    """
    has_home = users["home"].ge(0).to_numpy()
    block = np.full(len(users), -1)
    if blocks.summary["source"] == "places":
        block[has_home] = read_site_blocks(blocks)[users["home"][has_home]]
    else:
        block[has_home] = load_block_lookup(blocks)(
            users["home_x"][has_home].to_numpy(), users["home_y"][has_home].to_numpy()
        )
    return block


def find_user_number(records: Artifact[RecordsSummary], user_id: str) -> int:
    """Return the user number of an operator's id, or raise an `InputError` that does not contain the id.

    Args:
        records: Imported records.
        user_id: Id as in the input files. Surrounding whitespace is ignored.
    """
    users = records.read_table("users")
    if matches := users.filter(pc.field("user_id") == user_id.strip())["user"].to_pylist():
        return matches[0]
    raise InputError("No user in this study has that id.")


def _read_cleaned_records(artifact: Artifact[Any], user: int) -> Tracks:
    tracks = CLEAN.find_ancestor(artifact).read_user_tracks("records", user)
    if not len(tracks):
        raise InputError(f"The study has no user number {user}.")
    return tracks


def _to_local_minutes(frame: pd.DataFrame) -> pd.DataFrame:
    times = frame.select_dtypes("datetimetz")
    return frame.assign(**{name: times[name].dt.tz_localize(None).astype("int64") / MINUTE_US for name in times})


def _format_records(tracks: Tracks, sites: pd.DataFrame, projection: Projection, timezone: str) -> pd.DataFrame:
    local_time = to_wall_time(tracks["time"], timezone)
    serving_sites = sites.iloc[tracks["site"]]
    lon, lat = projection.to_degrees(tracks["x"], tracks["y"])
    return pd.DataFrame(
        {
            "time": local_time / MINUTE_US,
            "day": local_time // DAY_US,
            "minute": local_time % DAY_US / MINUTE_US,
            **{name: tracks[name] for name in ("tower", "site", "clean", "place", "radius_m")},
            "lon": lon,
            "lat": lat,
            "reason": np.array(REASONS)[tracks["reason"]],
            "raw_lon": serving_sites["lon"].to_numpy(),
            "raw_lat": serving_sites["lat"].to_numpy(),
            "distance_m": np.hypot(
                serving_sites["x"].to_numpy() - tracks["x"], serving_sites["y"].to_numpy() - tracks["y"]
            ),
            "gap_s": np.diff(tracks["time"], prepend=np.nan) / SECOND_US,
        }
    )
