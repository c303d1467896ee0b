"""Small networks for tracks written as letters. Sites A to Y are 400 m apart on a road, and Z is 20 km from it."""

import numpy as np
import pandas as pd

from tests.support import make_tracks
from trajcal.cleaning.cleaners import clean_tracks
from trajcal.cleaning.hmm_parameters import compute_site_geometry
from trajcal.cleaning.network import ANTENNA_COLUMNS, build_network, fit_network
from trajcal.cleaning.settings import CleanSettings


def make_letter_tracks(*letters, minutes=30):
    """Build tracks on a network with one tower per site."""
    tracks = make_tracks(*letters, minutes=minutes)
    return tracks.assign(tower=tracks["site"])


def make_geometric_network(x, y, site=None, **antennas):
    """Build a network from the geometry alone, without fitting it to records."""
    towers = pd.DataFrame({"site": np.arange(len(x)) if site is None else site, **antennas})
    no_records = make_letter_tracks("A").take(slice(0))
    return build_network(fit_network(no_records, towers.reindex(columns=["site", *ANTENNA_COLUMNS]), x, y))


_X = np.append(np.arange(25) * 400.0, 0)
_Y = np.append(np.zeros(25), 20_000)
ROAD_SITES = compute_site_geometry(_X, _Y)
ROAD = make_geometric_network(_X, _Y)


def clean_letter_tracks(*letters, minutes=30, **settings):
    return clean_tracks(make_letter_tracks(*letters, minutes=minutes), ROAD, CleanSettings(**settings))
