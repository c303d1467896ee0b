"""Causal position estimates, which depend on earlier records only and are the input of forecasts."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.cleaning.coverage import TowerCoverage
from trajcal.cleaning.hmm_parameters import STAYING
from trajcal.cleaning.places import UserPlaces, find_places

_RECLUSTER_GROWTH = 1.6  # places are clustered again whenever a user's record count has grown by this factor


class _SitePlaces(NamedTuple):
    """Per site, the place of the majority of one user's records at that site, or -1."""

    place: np.ndarray
    vote_margin: np.ndarray  # counter of the Boyer-Moore majority vote


@kernel
def estimate_causal_positions(
    offsets: np.ndarray, time: np.ndarray, tower: np.ndarray, causal: np.ndarray, coverage: TowerCoverage
) -> tuple[np.ndarray, np.ndarray]:
    """Position each record at the place that earlier records with the same causal site formed.

    A record whose site has no place yet is positioned at its tower's coverage centroid.

    Args:
        offsets: First row of each user, then the row count; shape (users + 1,).
        time: UTC time of each record, in microseconds.
        tower: Serving tower of each record.
        causal: Causal site estimate of each record.
        coverage: Coverage of all towers.

    Returns:
        x and y in metres, each of shape (records,).
    """
    x = coverage.x[tower].astype(np.float32)
    y = coverage.y[tower].astype(np.float32)
    staying = np.full(len(time), STAYING, np.int8)
    site_places = _SitePlaces(np.full(len(coverage.phone_density), -1), np.zeros(len(coverage.phone_density), np.int64))
    for user in range(len(offsets) - 1):
        first = offsets[user]
        stop = offsets[user + 1]
        history_stop = first + 1
        while history_stop < stop:
            history = slice(first, history_stop)
            places = find_places(time[history], tower[history], causal[history], staying[history], coverage)
            _count_place_votes(causal[history], places, site_places)
            next_stop = min(first + int(_RECLUSTER_GROWTH * (history_stop - first)) + 1, stop)
            for i in range(history_stop, next_stop):
                place = site_places.place[causal[i]]
                if place >= 0:
                    x[i] = places.x[place]
                    y[i] = places.y[place]
            for site in causal[history]:
                site_places.place[site] = -1
                site_places.vote_margin[site] = 0
            history_stop = next_stop
    return x, y


@inline_kernel
def _count_place_votes(site: np.ndarray, places: UserPlaces, site_places: _SitePlaces) -> None:
    for i, place in enumerate(places.labels):
        if site_places.vote_margin[site[i]] == 0:
            site_places.place[site[i]] = place
        site_places.vote_margin[site[i]] += 1 if place == site_places.place[site[i]] else -1


def find_last_site_positions(records: Tracks, x: np.ndarray, y: np.ndarray, coverage: TowerCoverage) -> Tracks:
    """Find the most recent place position that each user's sites were assigned.

    Args:
        records: Cleaned records with the columns user, tower and causal.
        x, y: Result of `estimate_causal_positions` for `records`.
        coverage: Coverage of all towers.

    Returns:
        One row per user and site, with the columns user, site, x and y.
    """
    rows = np.flatnonzero(mark_run_starts(records["user"], records["causal"], x, y))
    tower = records["tower"][rows]
    is_place = (x[rows] != coverage.x[tower].astype(np.float32)) | (y[rows] != coverage.y[tower].astype(np.float32))
    latest_first = rows[is_place][::-1]
    keys = _pack_keys(records["user"][latest_first], records["causal"][latest_first])
    rows = latest_first[np.unique(keys, return_index=True)[1]]
    return Tracks({"user": records["user"][rows], "site": records["causal"][rows], "x": x[rows], "y": y[rows]})


def lookup_site_positions(
    records: Tracks, site_positions: Tracks, coverage: TowerCoverage
) -> tuple[np.ndarray, np.ndarray]:
    """Position later records at the last known place of their causal site, or else at their tower's coverage centroid.

    Args:
        records: Cleaned records with the columns user, tower and causal.
        site_positions: Result of `find_last_site_positions` for earlier records.
        coverage: Coverage of all towers.

    Returns:
        x and y in metres, each of shape (records,).
    """
    x = coverage.x[records["tower"]].astype(np.float32)
    y = coverage.y[records["tower"]].astype(np.float32)
    row = pd.Index(_pack_keys(site_positions["user"], site_positions["site"])).get_indexer(
        _pack_keys(records["user"], records["causal"])
    )
    x[row >= 0] = site_positions["x"][row[row >= 0]]
    y[row >= 0] = site_positions["y"][row[row >= 0]]
    return x, y


def _pack_keys(user: np.ndarray, site: np.ndarray) -> np.ndarray:
    return user.astype(np.int64) << 32 | site
