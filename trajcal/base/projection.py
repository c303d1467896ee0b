"""The map projection from longitude and latitude to the planar metres that all methods use."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

METERS_PER_DEGREE = 111_195.0  # Along a meridian; for approximate sizes only.


@dataclass(frozen=True)
class Projection:
    """A map projection, defined by the PROJ string `crs`.

    The constructors create an oblique stereographic projection about the centre of the data. It is conformal, with a
    scale error of 0.01% at 130 km from the centre and 0.6% at 1,000 km.
    """

    crs: str

    @classmethod
    def from_origin(cls, lon: float, lat: float) -> Self:
        """Create the projection whose origin is the given point.

        Args:
            lon: Longitude in degrees.
            lat: Latitude in degrees.
        """
        return cls(f"+proj=sterea +lon_0={lon:.6f} +lat_0={lat:.6f} +ellps=WGS84 +units=m")

    @classmethod
    def from_points(cls, lon: np.ndarray, lat: np.ndarray) -> Self:
        """Create the projection about the median of points, which may span the antimeridian.

        Args:
            lon: Longitudes in degrees, shape (n,). Non-finite points are ignored.
            lat: Latitudes in degrees, shape (n,).
        """
        is_finite = np.isfinite(lon) & np.isfinite(lat)
        if not is_finite.any():
            return cls.from_origin(0.0, 0.0)
        mean_lon = np.degrees(np.angle(np.exp(1j * np.radians(lon[is_finite])).mean()))
        east_of_mean = _wrap_longitude(lon[is_finite] - mean_lon)
        return cls.from_origin(
            float(_wrap_longitude(mean_lon + np.median(east_of_mean))), float(np.median(lat[is_finite]))
        )

    @classmethod
    def from_geometries(cls, geometries: Any) -> Self:
        """Create the projection about the median corner of the geometries' bounding boxes.

        Args:
            geometries: Shapely geometry or array of geometries, in degrees.
        """
        import shapely

        corners = shapely.bounds(geometries).reshape(-1, 2)
        return cls.from_points(corners[:, 0].round(2), corners[:, 1].round(2))

    def to_meters(self, lon: np.ndarray, lat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project coordinates to metres east and north of the origin. Missing or invalid coordinates give NaN.

        Args:
            lon: Longitudes in degrees.
            lat: Latitudes in degrees, broadcastable with `lon`.
        """
        return self._transform_coordinates(lon, lat, inverse=False)

    def to_degrees(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert projected coordinates to longitude and latitude in degrees.

        Args:
            x: Metres east of the origin.
            y: Metres north of the origin, broadcastable with `x`.
        """
        return self._transform_coordinates(x, y, inverse=True)

    def project_geometry(self, geometries: Any) -> Any:
        """Transform geometry from degrees to metres.

        Args:
            geometries: Shapely geometry, array of geometries, or None.
        """
        import shapely

        return shapely.transform(geometries, self.to_meters, interleaved=False)

    def unproject_geometry(self, geometries: Any) -> Any:
        """Transform geometry from metres to degrees.

        Args:
            geometries: Shapely geometry, array of geometries, or None.
        """
        import shapely

        return shapely.transform(geometries, self.to_degrees, interleaved=False)

    def _transform_coordinates(
        self, source_x: np.ndarray, source_y: np.ndarray, *, inverse: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        source_x, source_y = np.broadcast_arrays(np.asarray(source_x, np.float64), np.asarray(source_y, np.float64))
        target_x, target_y = _get_proj(self.crs)(source_x.ravel(), source_y.ravel(), inverse=inverse)
        target_x = np.reshape(target_x, source_x.shape)
        target_y = np.reshape(target_y, source_x.shape)
        is_invalid = np.isinf(target_x) | np.isinf(
            target_y
        )  # PROJ returns infinity for a point that it cannot transform.
        return np.where(is_invalid, np.nan, target_x), np.where(is_invalid, np.nan, target_y)


@lru_cache(maxsize=32)
def _get_proj(crs: str) -> Any:
    import pyproj

    return pyproj.Proj(crs)


def _wrap_longitude(degrees: Any) -> Any:
    """Wrap longitudes to the interval [-180, 180)."""
    return (degrees + 180) % 360 - 180
