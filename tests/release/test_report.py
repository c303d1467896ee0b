"""The report, and the downloads of the pages' figures."""

import datetime as dt
import html
import re

import numpy as np
import pandas as pd
import pytest
import shapely

import trajcal
from tests.support import TIMEZONE
from trajcal import InputError
from trajcal.charts.report_figure import ReportFigure
from trajcal.charts.svg_map import SvgMap
from trajcal.release.figure_data import add_suppressed_bins, release_user_histogram, write_figure_data
from trajcal.release.report_html import ReportContent, render_report


def render_report_without_scripts(study, tmp_path, **settings):
    trajcal.report(study, tmp_path / "report.html", **settings)
    return re.sub(r"<script.*?</script>", "", (tmp_path / "report.html").read_text(encoding="utf-8"), flags=re.DOTALL)


def test_report_shows_released_values_and_no_suppressed_rows(town, tmp_path):
    report = render_report_without_scripts(town, tmp_path)
    [released] = trajcal.table(town, "commuting")["people"]
    assert released != 30 and f'<td>west</td><td>centre</td><td class="number">{released:.3g}</td>' in report
    assert "<td>east</td>" not in report and ">east</text>" not in report
    assert "<td>east</td>" in render_report_without_scripts(town, tmp_path, min_users=0)


def test_report_has_captions_settings_date_and_staleness(town, tmp_path):
    report = render_report_without_scripts(town, tmp_path)
    assert report.count("<figure>") == len(re.findall(r"</b> \w[^<]+\.</figcaption></figure>", report)) > 8
    assert report.count('class="map"') == 5  # blocks, night, day, flows and commutes
    assert "method: none" in report and re.search(r"Made on \d{4}-\d\d-\d\d", report)
    assert str(tmp_path) not in report and "Stale" not in report
    trajcal.clean(town, method="rules")
    assert "Stale population and flows: the stays, trips and homes changed" in render_report_without_scripts(
        town, tmp_path
    )


def test_higher_threshold_omits_forecasts_of_counts_released_at_the_default(town, tmp_path):
    trajcal.count_records(town)
    trajcal.forecast_volumes(town, model="profile")
    assert "The busiest block, centre" in render_report_without_scripts(town, tmp_path)
    assert "The busiest block" not in render_report_without_scripts(town, tmp_path, min_users=60)


def test_blocks_around_positions_from_the_records_are_not_drawn(tmp_path):
    times = pd.date_range("2024-03-04", periods=48, freq="h")
    records = pd.DataFrame({"user": "u", "time": times, "lon": 120 + times.hour // 8 / 50, "lat": 30.0})
    trajcal.import_records(tmp_path / "study", records, timezone=TIMEZONE)
    trajcal.count_people(tmp_path / "study")
    report = render_report_without_scripts(tmp_path / "study", tmp_path, min_users=0)
    assert "would show where users were" in report and 'class="map"' not in report


def test_user_histogram_passes_disclosure_control(prepared):
    cleaned = prepared.get_selected("clean")
    shares = cleaned.read_frame("users")["noise_share"]
    for threshold, bin_count in ((0, 25), (15, 5)):  # with 80 users, the default threshold needs wide bins
        exact = np.histogram(shares, bin_count, (0, 1))[0]
        bins = add_suppressed_bins(release_user_histogram(prepared, cleaned, "noise_share", threshold, str(threshold)))
        assert len(bins) == bin_count and bins["users"].isna().equals(bins["suppressed"])
        assert bins["suppressed"][exact <= threshold * 2 / 3].all()
        assert not bins["suppressed"][exact > threshold * 4 / 3].any()
        assert ((bins["users"] - exact).abs() < 6 * bins["noise_sd"]).all()
        assert (bins["users"] != exact).any() or threshold
    assert bins["released_share"].between(0.5, 1).all()
    with pytest.raises(InputError, match="No bin"):
        add_suppressed_bins(release_user_histogram(prepared, cleaned, "noise_share", 200))


def test_figure_data_is_logged_and_rejects_user_columns(open_page, village, tmp_path):
    write_figure_data(village, "files", pd.DataFrame({"File": ["=x"]}), tmp_path / "files.csv")
    assert pd.read_csv(tmp_path / "files.csv")["File"].tolist() == ["'=x"]
    releases = open_page("Privacy", village).dataframe[1].value
    assert releases[["Table", "Form"]].to_numpy().tolist() == [["files", "Not personal"]]
    with pytest.raises(AssertionError, match="must be a declared export"):
        write_figure_data(village, "users", pd.DataFrame({"User": [1]}), tmp_path / "users.csv")


def test_svg_map_is_to_scale_and_escapes_labels():
    square = np.array([shapely.box(0, 0, 0.1, 0.1)])  # 11.13 km wide
    svg_map = SvgMap(square)
    svg_map.add_polygons(square, "#000000")
    svg_map.add_labels(shapely.centroid(square), ["<b>x"])
    svg = svg_map.to_html()
    x_pixels = [float(x) for x in re.findall(r"([\d.]+),", re.search(r'd="(.*?)"', svg)[1])]
    bar_pixels, bar_km = re.search(r"v5h([\d.]+)v.*>(\d+) km<", svg).groups()
    assert np.ptp(x_pixels) / float(bar_pixels) * int(bar_km) == pytest.approx(11.13, rel=0.01)
    assert html.escape("<b>x") in svg


def test_report_escapes_title_paragraphs_captions_and_tables():
    text = "<img src=x>"
    figure = ReportFigure(pd.DataFrame({text: [text]}), text)
    page = render_report(ReportContent(text, dt.datetime.now(dt.UTC), {text: text}, text, {text: [text, figure]}))
    assert text not in page
    assert page.count("&lt;img src=x&gt;") == 11
