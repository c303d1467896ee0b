"""Geometry shared by the maps of the pages and the report."""

import numpy as np
import pandas as pd
import pyproj
import shapely

from trajcal.base.projection import Projection
from trajcal.blocks.steps import OutlineSummary
from trajcal.study import Artifact

_WGS84 = pyproj.Geod(ellps="WGS84")
_VERTEX_COUNT = 41
_SIMPLIFY_TOLERANCE_M = 8


def make_discs(lon: np.ndarray, lat: np.ndarray, radius_m: np.ndarray) -> np.ndarray:
    """Create geodesic discs as polygons in degrees.

    Args:
        lon: [disc], longitude of the centre.
        lat: [disc], latitude of the centre.
        radius_m: [disc], radius in metres.
    """
    bearings = np.tile(np.linspace(0, 360, _VERTEX_COUNT)[:-1], (len(lon), 1))
    return shapely.polygons(_compute_destinations(lon, lat, bearings, radius_m))


def make_sectors(
    lon: np.ndarray, lat: np.ndarray, azimuth: np.ndarray, beam_width: np.ndarray, range_m: np.ndarray
) -> np.ndarray:
    """Create each tower's coverage sector as a polygon in degrees.

    Args:
        lon: [tower], longitude.
        lat: [tower], latitude.
        azimuth: [tower], degrees clockwise from north. NaN is omnidirectional, and gives a disc of half the range.
        beam_width: [tower], opening angle in degrees.
        range_m: [tower], radius in metres.
    """
    shapes = make_discs(lon, lat, range_m / 2)
    is_directional = np.isfinite(azimuth)
    bearings = azimuth[is_directional, None] + beam_width[is_directional, None] * np.linspace(
        -0.5, 0.5, _VERTEX_COUNT // 4
    )
    arcs = _compute_destinations(lon[is_directional], lat[is_directional], bearings, range_m[is_directional])
    sites = np.column_stack([lon[is_directional], lat[is_directional]])[:, None]
    shapes[is_directional] = shapely.polygons(np.concatenate([sites, arcs], axis=1))
    return shapes


def _compute_destinations(lon: np.ndarray, lat: np.ndarray, bearings: np.ndarray, distance_m: np.ndarray) -> np.ndarray:
    """Return [shape, vertex, (lon, lat)]: the points at `distance_m` along each bearing."""
    lon, lat, distance_m = (np.repeat(values, bearings.shape[1]) for values in (lon, lat, distance_m))
    end_lon, end_lat, _ = _WGS84.fwd(lon, lat, bearings.ravel(), distance_m)
    end_lon = lon + (end_lon - lon + 180) % 360 - 180  # keeps a shape contiguous across the antimeridian
    return np.column_stack([end_lon, end_lat]).reshape(*bearings.shape, 2)


def make_flow_curves(starts: np.ndarray, ends: np.ndarray, curvature: float | np.ndarray = 0.6) -> np.ndarray:
    """Create lines that curve to the right of their direction, so that opposite flows do not overlap.

    Args:
        starts: [line, 2], start coordinates.
        ends: [line, 2], end coordinates.
        curvature: Scalar or [line]; the midpoint is offset by a quarter of this times the length.
    """
    start = (starts @ [1, 1j])[:, None]  # as complex numbers, where multiplying by -1j rotates clockwise
    end = (ends @ [1, 1j])[:, None]
    fractions = np.linspace(0, 1, 13)
    curves = start + (end - start) * (fractions - 1j * np.reshape(curvature, (-1, 1)) * fractions * (1 - fractions))
    return shapely.linestrings(np.stack([curves.real, curves.imag], axis=-1))


def choose_scale_bar(map_width_m: float) -> tuple[float, str]:
    """Return the length in metres and the label of a scale bar: a round length of up to a sixth of the width.

    Args:
        map_width_m: Width of the map in metres.
    """
    max_length_m = map_width_m / 6
    power = 10 ** np.floor(np.log10(max_length_m))
    length_m = max(step * power for step in (1, 2, 5) if step * power <= max_length_m)
    return length_m, f"{length_m / 1_000:g} km" if length_m >= 1_000 else f"{length_m:g} m"


def read_outline_layer(outline: Artifact[OutlineSummary], table_name: str) -> pd.DataFrame:
    """Read a map layer with each row's simplified `shape` in degrees, its `length` and its bounds.

    Args:
        outline: Outline artifact of road-based blocks.
        table_name: `roads` or `water`.
    """
    rows = outline.read_frame(table_name)
    shapes = shapely.simplify(shapely.from_wkb(rows["shape"]), _SIMPLIFY_TOLERANCE_M)
    shapes = Projection(outline.summary["crs"]).unproject_geometry(shapes)
    rows = rows.assign(shape=shapes, length=shapely.length(shapes))
    rows[["west", "south", "east", "north"]] = shapely.bounds(shapes)
    return rows
