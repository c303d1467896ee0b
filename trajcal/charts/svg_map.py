"""Static maps as inline SVG, which print and need no script."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import shapely

from trajcal.base.projection import Projection
from trajcal.charts.map_shapes import choose_scale_bar

_MARGIN = 0.03
_MIN_SPAN_M = 500
_TEXT_COLOR = "#262A34"
_TEXT_STYLE = 'font-size="11" text-anchor="middle"'


class SvgMap:
    """A map fitted to some shapes. Layers are drawn in the order in which they are added.

    Args:
        extent_shapes: Shapely geometries, in degrees, that the frame must contain.
        width: Width in pixels.
        max_height: Maximum height in pixels; the minimum is half of it.
    """

    def __init__(self, extent_shapes: np.ndarray, width: int = 680, max_height: int = 440) -> None:
        self._projection = Projection.from_geometries(extent_shapes)
        west, south, east, north = shapely.total_bounds(self._projection.project_geometry(extent_shapes))
        span = np.maximum([east - west, north - south], _MIN_SPAN_M) * (1 + 2 * _MARGIN)
        self._meters_per_pixel = max(span / [width, max_height])
        self._center = np.array([west + east, south + north]) / 2
        self._size = np.array([width, round(max(span[1] / self._meters_per_pixel, max_height / 2))])
        self._layers: list[str] = []
        self._legend = ""

    def add_polygons(self, shapes: np.ndarray, fill: str | Sequence[str], stroke: str = "#FFFFFF") -> None:
        """Add filled polygons.

        Args:
            shapes: Polygons in degrees; None is skipped.
            fill: One colour, or one for each shape.
            stroke: Colour of the outlines.
        """
        fills = np.broadcast_to(np.array(fill), len(shapes))
        style = f'stroke="{stroke}" stroke-width="0.5" fill-rule="evenodd"'
        for shape, color in zip(self._to_pixels(shapes), fills, strict=True):
            if shape is not None:
                rings = shapely.get_rings(shapely.get_parts(shape))
                self._layers.append(f'<path d="{_to_svg_path(rings)}" fill="{color}" {style}/>')

    def add_lines(self, shapes: np.ndarray, color: str, width: Any, opacity: float = 1) -> None:
        """Add lines.

        Args:
            shapes: Line strings in degrees.
            color: Stroke colour.
            width: Width in pixels: a scalar, or one for each shape.
            opacity: From 0 to 1.
        """
        widths = np.broadcast_to(np.round(width, 1), len(shapes))
        pixel_shapes = self._to_pixels(shapes)
        style = f'fill="none" stroke="{color}" stroke-opacity="{opacity}" stroke-linecap="round"'
        for width_px in np.unique(widths):
            path = _to_svg_path(shapely.get_parts(pixel_shapes[widths == width_px]))
            self._layers.append(f'<path d="{path}" stroke-width="{width_px}" {style}/>')

    def add_points(self, points: np.ndarray, color: str, radius: Any, opacity: float = 1) -> None:
        """Add circular markers.

        Args:
            points: Shapely points in degrees.
            color: Fill colour.
            radius: Radius in pixels: a scalar, or one for each point.
            opacity: From 0 to 1.
        """
        radii = np.broadcast_to(radius, len(points))
        style = f'fill="{color}" fill-opacity="{opacity}"'
        for point, radius_px in zip(self._to_pixels(points), radii, strict=True):
            self._layers.append(f'<circle cx="{point.x:.1f}" cy="{point.y:.1f}" r="{radius_px:.1f}" {style}/>')

    def add_labels(self, points: np.ndarray, texts: Sequence[str]) -> None:
        """Add centred text labels.

        Args:
            points: Shapely points in degrees.
            texts: One label for each point; HTML is escaped.
        """
        style = f'{_TEXT_STYLE} fill="{_TEXT_COLOR}" stroke="#FFF" stroke-width="3" paint-order="stroke"'
        for point, text in zip(self._to_pixels(points), texts, strict=True):
            self._layers.append(f'<text x="{point.x:.0f}" y="{point.y + 4:.0f}" {style}>{html.escape(text)}</text>')

    def set_legend(self, items: Mapping[str, str], title: str = "") -> None:
        """Set the legend below the map.

        Args:
            items: Colour by label.
            title: The measure and its unit.
        """
        self._legend = render_legend(items, title)

    def to_html(self) -> str:
        """Render the map, its scale bar and its legend as an HTML fragment."""
        width, height = self._size
        frame = f'viewBox="0 0 {width} {height}" width="{width}" role="img" class="map"'
        return f"<svg {frame}>{''.join(self._layers)}{self._render_scale_bar()}</svg>{self._legend}"

    def _to_pixels(self, shapes: np.ndarray) -> np.ndarray:
        def transform_coordinates(coordinates_m: np.ndarray) -> np.ndarray:
            # SVG's y axis points down
            return (coordinates_m - self._center) / self._meters_per_pixel * [1, -1] + self._size / 2

        return shapely.simplify(
            shapely.transform(self._projection.project_geometry(shapes), transform_coordinates), 0.4
        )

    def _render_scale_bar(self) -> str:
        length_m, text = choose_scale_bar(self._size[0] * self._meters_per_pixel)
        length_px = length_m / self._meters_per_pixel
        bottom = self._size[1] - 10
        bar = f'<path class="scale" d="M10,{bottom - 5}v5h{length_px:.1f}v-5" fill="none" stroke="{_TEXT_COLOR}"/>'
        return f'{bar}<text x="{10 + length_px / 2:.0f}" y="{bottom - 6}" {_TEXT_STYLE}>{text}</text>'


def _to_svg_path(lines: np.ndarray) -> str:
    return "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in shapely.get_coordinates(line)) for line in lines)


def render_legend(items: Mapping[str, str], title: str = "") -> str:
    """Render a row of colour swatches as HTML.

    Args:
        items: Colour by label.
        title: The measure and its unit.
    """
    swatch = "display:inline-block;width:1.5em;height:.95em;border-radius:3px;background:{}"
    parts = [f"<b data-text>{html.escape(title)}</b>"] if title else []
    parts += [
        '<span style="display:inline-flex;align-items:center;gap:.4em">'
        f'<i data-swatch style="{swatch.format(color)};flex:none"></i>'
        f"<span data-text>{html.escape(text)}</span></span>"
        for text, color in items.items()
    ]
    row = "display:flex;flex-wrap:wrap;gap:.2em 1.1em;align-items:center;font-size:.9rem"
    return f'<div data-legend style="{row}">{"".join(parts)}</div>'
