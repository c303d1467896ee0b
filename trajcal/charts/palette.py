"""The colour-blind-safe palette (after Okabe and Ito, and Tol), and the colour scales of choropleth maps."""

from typing import NamedTuple

import numpy as np

RAW_COLOR = "#E69F00"
CLEAN_COLOR = "#0072B2"
FLAGGED_COLOR = "#CC3377"
GOOD_COLOR = "#009E73"
MUTED_COLOR = "#8C96A0"
WATER_COLOR = "#9CC7E0"
CATEGORICAL_COLORS = (
    "#7B66D2",
    "#44AA99",
    "#DDCC77",
    "#AA4499",
    "#88CCEE",
    "#999933",
    "#CC6677",
    "#117733",
    "#882255",
    "#6699CC",
)
SEQUENTIAL_COLORS = ("#E3EFF4", "#A9D5DF", "#5FB0C9", "#2F7FB5", "#2A4B8F")  # low to high
HEAT_COLORS = ("#CFDCE3", "#FDD87A", "#F79646", "#D9432F", "#7A1049")  # traffic classes
_CHANGE_COLORS = (CLEAN_COLOR, SEQUENTIAL_COLORS[1], "#EEF1F3", HEAT_COLORS[2], HEAT_COLORS[3])
_CHANGE_STOPS = np.linspace(-0.3, 0.3, len(_CHANGE_COLORS))


def to_rgba(color: str, alpha: int = 255) -> list[int]:
    """Convert a colour to [red, green, blue, alpha], each from 0 to 255.

    Args:
        color: Colour as `#RRGGBB`.
        alpha: Opacity, from 0 to 255.
    """
    return [*bytes.fromhex(color[1:]), alpha]


def interpolate_colors(values: np.ndarray, colors: tuple[str, ...] = SEQUENTIAL_COLORS) -> list[str]:
    """Map values to `#rrggbb` colours by linear interpolation.

    Args:
        values: Values from 0 to 1. NaN maps to grey.
        colors: Evenly spaced colour stops.
    """
    stops = np.array([to_rgba(color)[:3] for color in colors])
    interpolated = np.column_stack(
        [np.interp(np.nan_to_num(values), np.linspace(0, 1, len(stops)), channel) for channel in stops.T]
    )
    return [
        MUTED_COLOR if np.isnan(value) else "#" + row.tobytes().hex()
        for value, row in zip(values, interpolated.astype(np.uint8), strict=True)
    ]


def make_class_colors(class_count: int) -> list[str]:
    """Return one colour for each traffic class, from low to high.

    Args:
        class_count: Number of classes.
    """
    return interpolate_colors(np.linspace(0, 1, class_count), HEAT_COLORS)


class ChoroplethStyle(NamedTuple):
    """Fill colours of a map's areas, with the legend."""

    colors: list[str]  # one for each area; grey for a missing value
    legend: dict[str, str]
    title: str


def format_compact_number(value: float) -> str:
    """Format a count as an integer from 10 upwards, and with two significant digits below.

    Args:
        value: Number of people or trips.
    """
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def make_density_style(people: np.ndarray, hourly_people: np.ndarray, area_km2: np.ndarray) -> ChoroplethStyle:
    """Colour areas by population density, on a square-root scale.

    Args:
        people: [area], the counts to show.
        hourly_people: [hour, area], which sets the scale so that hours are comparable.
        area_km2: [area]; where it is 0, the count itself is used.
    """
    divisor = np.where(area_km2 > 0, area_km2, 1.0)
    peaks = np.nan_to_num(hourly_people).max(axis=0) / divisor
    scale_max = float(np.quantile(peaks[peaks > 0], 0.98)) if peaks.any() else 1.0
    steps = np.linspace(0, 1, len(SEQUENTIAL_COLORS))
    legend = {
        format_compact_number(scale_max * step**2): color for step, color in zip(steps, SEQUENTIAL_COLORS, strict=True)
    }
    title = "People per km²" if (area_km2 > 0).any() else "People"
    return ChoroplethStyle(interpolate_colors(np.sqrt(people / divisor / scale_max)), legend, title)


def make_volume_change_style(change: np.ndarray) -> ChoroplethStyle:
    """Colour cells by forecast volume relative to the seasonal baseline, clipped at ±30%.

    Args:
        change: [cell], relative difference.
    """
    scaled = np.interp(change, _CHANGE_STOPS[[0, -1]], [0, 1])
    stops = [f"{stop:+.0%}" if stop else "Baseline" for stop in _CHANGE_STOPS.round(2)]
    legend = dict(zip(stops, _CHANGE_COLORS, strict=True))
    return ChoroplethStyle(
        interpolate_colors(scaled, _CHANGE_COLORS), legend, "Daily forecast against the seasonal baseline"
    )


def make_probability_style(probability: np.ndarray) -> ChoroplethStyle:
    """Colour cells by their probability of exceeding capacity.

    Args:
        probability: [cell], from 0 to 1.
    """
    stops = [f"{stop:.0%}" for stop in np.linspace(0, 1, len(HEAT_COLORS))]
    return ChoroplethStyle(
        interpolate_colors(probability, HEAT_COLORS),
        dict(zip(stops, HEAT_COLORS, strict=True)),
        "Probability of exceeding capacity",
    )
