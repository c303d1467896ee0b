"""Conversion between WGS 84 and the Chinese offset datums GCJ-02 and BD-09."""

import numpy as np
from numpy import cos, pi, sin, sqrt

_SEMI_MAJOR_AXIS_M = 6_378_245.0  # of the Krasovsky ellipsoid
_ECCENTRICITY_SQUARED = 0.006693421622965943
_ITERATION_COUNT = 5
_BD09_FREQUENCY = pi * 3000 / 180
LonLatPair = tuple[np.ndarray, np.ndarray]


def from_wgs84(lon: np.ndarray, lat: np.ndarray, datum: str) -> LonLatPair:
    """Convert WGS 84 coordinates to another datum, and return (lon, lat).

    Args:
        lon: Longitudes in degrees.
        lat: Latitudes in degrees.
        datum: Target datum: `wgs84`, `gcj02` or `bd09`.
    """
    if datum == "wgs84":
        return lon, lat
    lon, lat = _to_gcj02(lon, lat)
    if datum == "gcj02":
        return lon, lat
    radius = np.hypot(lon, lat) + 0.00002 * sin(lat * _BD09_FREQUENCY)
    angle = np.arctan2(lat, lon) + 0.000003 * cos(lon * _BD09_FREQUENCY)
    return radius * cos(angle) + 0.0065, radius * sin(angle) + 0.006


def to_wgs84(lon: np.ndarray, lat: np.ndarray, datum: str) -> LonLatPair:
    """Convert coordinates to WGS 84 by fixed-point iteration, to within 1 cm, and return (lon, lat).

    Args:
        lon: Longitudes in degrees.
        lat: Latitudes in degrees.
        datum: Source datum: `wgs84`, `gcj02` or `bd09`.
    """
    if datum == "wgs84":
        return lon, lat
    x = lon
    y = lat
    for _ in range(_ITERATION_COUNT):
        shifted_x, shifted_y = from_wgs84(x, y, datum)
        x = x + lon - shifted_x
        y = y + lat - shifted_y
    return x, y


def _sum_sinusoids(value: np.ndarray, *terms: tuple[float, float]) -> np.ndarray:
    return np.sum([amplitude * sin(value * pi * frequency) for amplitude, frequency in terms], axis=0) * 2 / 3


def _to_gcj02(lon: np.ndarray, lat: np.ndarray) -> LonLatPair:
    """Apply the published GCJ-02 offset, a sum of polynomials and sinusoids centred on 105° E, 35° N."""
    x = lon - 105
    y = lat - 35
    common_term = _sum_sinusoids(x, (20, 6), (20, 2))
    north = -100 + 2 * x + 3 * y + 0.2 * y * y + 0.1 * x * y + 0.2 * sqrt(abs(x)) + common_term
    north += _sum_sinusoids(y, (20, 1), (40, 1 / 3), (160, 1 / 12), (320, 1 / 30))
    east = 300 + x + 2 * y + 0.1 * x * x + 0.1 * x * y + 0.1 * sqrt(abs(x)) + common_term
    east += _sum_sinusoids(x, (20, 1), (40, 1 / 3), (150, 1 / 12), (300, 1 / 30))
    flattening = 1 - _ECCENTRICITY_SQUARED * sin(np.radians(lat)) ** 2
    in_china = (lon > 72.004) & (lon < 137.8347) & (lat > 0.8293) & (lat < 55.8271)
    return (
        lon + in_china * np.degrees(east * sqrt(flattening) / (_SEMI_MAJOR_AXIS_M * cos(np.radians(lat)))),
        lat + in_china * np.degrees(north * flattening**1.5 / (_SEMI_MAJOR_AXIS_M * (1 - _ECCENTRICITY_SQUARED))),
    )
