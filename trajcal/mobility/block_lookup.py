"""Point-in-polygon lookup of blocks, accelerated by a raster."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import shapely

from trajcal.base.tracks import mark_run_starts

_MAX_RASTER_SIZE, _MIN_PIXEL_M = 2_048, 10.0
_UNRESOLVED = -1


@dataclass(frozen=True)
class BlockLookup:
    """Callable that maps `x` and `y` in metres to block indices.

    A point on a border gets the lowest index, and a point outside all blocks gets the nearest block. The result is
    exact:
    the raster resolves pixels that lie entirely within one block, and geometric queries resolve the others.
    """

    polygons: np.ndarray
    raster: np.ndarray  # [column, row], with a margin of unresolved pixels
    west: float
    south: float
    pixel_m: float

    @classmethod
    def from_polygons(cls, polygons: np.ndarray, raster_polygons: np.ndarray | None = None) -> Self:
        """Rasterise the blocks.

        Args:
            polygons: Shapely polygons of all blocks, in metres.
            raster_polygons: Polygons whose bounding box the raster covers. Defaults to all.
        """
        from scipy import ndimage  # slow to import

        west, south, east, north = shapely.total_bounds(polygons if raster_polygons is None else raster_polygons)
        pixel = max(max(east - west, north - south) / _MAX_RASTER_SIZE, _MIN_PIXEL_M)
        shape = (int((east - west) / pixel) + 3, int((north - south) / pixel) + 3)
        lookup = cls(polygons, np.full(shape, _UNRESOLVED, np.int32), west - pixel, south - pixel, pixel)

        # Each connected component of non-border pixels lies in one block or in none.
        component, component_count = ndimage.label(~lookup._find_border_pixels())
        sample_pixel = np.zeros(component_count + 1, np.int64)
        sample_pixel[component.ravel()] = np.arange(component.size)
        column, row = np.unravel_index(sample_pixel, shape)
        block = lookup._find_containing_blocks(
            shapely.points(west + (column - 0.5) * pixel, south + (row - 0.5) * pixel)
        )
        block[0] = _UNRESOLVED
        lookup.raster[:] = block[component]
        return lookup

    def __call__(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        block = self.raster[self._locate_pixels(x, y)]
        rows = np.flatnonzero(block == _UNRESOLVED)
        if not len(rows):
            return block
        is_new = mark_run_starts(x[rows], y[rows])  # a stay repeats its position many times
        points = shapely.points(x[rows[is_new]], y[rows[is_new]])
        exact = self._find_containing_blocks(points)
        outside = np.flatnonzero(exact == _UNRESOLVED)
        if len(outside):
            point, nearest = shapely.STRtree(self.polygons).query_nearest(points[outside], all_matches=False)
            exact[outside[point]] = nearest
        block[rows] = exact[np.cumsum(is_new) - 1]
        return block

    def _locate_pixels(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns, rows = self.raster.shape
        column = ((np.asarray(x, np.float64) - self.west) / self.pixel_m).clip(0, columns - 1)
        row = ((np.asarray(y, np.float64) - self.south) / self.pixel_m).clip(0, rows - 1)
        return column.astype(np.intp), row.astype(np.intp)

    def _find_border_pixels(self) -> np.ndarray:
        """Return a mask of the margin and of every pixel that a border may cross."""
        border = np.ones(self.raster.shape, bool)
        border[1:-1, 1:-1] = False
        rings = shapely.get_rings(shapely.get_parts(self.polygons))
        points, ring = shapely.get_coordinates(shapely.segmentize(rings, self.pixel_m / 2), return_index=True)
        column, row = self._locate_pixels(*points.T)
        border[column, row] = True
        step = np.flatnonzero(ring[1:] == ring[:-1])  # a diagonal step cuts the corner of a third pixel
        border[column[step], row[step + 1]] = True
        border[column[step + 1], row[step]] = True
        return border

    def _find_containing_blocks(self, points: np.ndarray) -> np.ndarray:
        block, point = shapely.STRtree(points).query(self.polygons, "intersects")
        first = np.full(len(points), len(self.polygons), np.int32)
        np.minimum.at(first, point, block)
        return np.where(first < len(self.polygons), first, np.int32(_UNRESOLVED))
