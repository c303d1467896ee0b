import numpy as np
import pyproj
import pytest
import shapely

from trajcal.base.formatting import format_count
from trajcal.charts.glossary import METRIC_TERMS, find_definition
from trajcal.charts.trajectories import MAX_FRAMES, AnimatedTrack, plot_day_animation
from trajcal.ui.maps import build_scale_bar_layers

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("bbox", "text", "expected_length_m"),
    [((120.0, 30.0, 120.2, 30.2), "2 km", 2_000), ((18.0, 69.6, 18.1, 69.65), "500 m", 500)],
)
def test_scale_bar_length_matches_label(bbox, text, expected_length_m):
    bar, label = build_scale_bar_layers(bbox, [0, 0, 0, 255])
    lon, lat = np.transpose(bar.data[0]["path"][1:3])
    assert label.data[0]["text"] == text
    assert pyproj.Geod(ellps="WGS84").line_length(lon, lat) == pytest.approx(expected_length_m, rel=0.01)


def test_subsampled_animation_keeps_first_and_last_record():
    lon = np.linspace(120, 121, 1_000)
    chart = plot_day_animation(
        [str(i) for i in range(1_000)], {"raw": AnimatedTrack("#000", lon, lon - 90)}, [shapely.box(0, 0, 1, 1)]
    )
    assert len(chart.frames) == MAX_FRAMES
    assert [chart.frames[i].data[0].x[-1] for i in (0, -1)] == [120, 121]
    assert chart.layout.sliders[0].steps[-1].label == "999"


@pytest.mark.parametrize(
    ("label", "term"),
    [
        ("Fleiss' kappa", "Kappa"),
        ("Top@5 %", "Top@k"),
        ("Macro f1", "Macro-F1"),
        ("Rank correlation with the score", "Rank correlation"),
        ("Users", None),
    ],
)
def test_metric_label_resolves_to_glossary_definition(label, term):
    assert find_definition(label) == METRIC_TERMS.get(term)


def test_count_formatting_pluralizes_noun():
    assert [format_count(number, "user") for number in (0, 1, 2_048)] == ["0 users", "1 user", "2,048 users"]
