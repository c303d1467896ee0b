"""Rendering of a report as one self-contained HTML page, from the Jinja2 templates in `templates/`."""

import datetime as dt
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from trajcal.charts.glossary import METRIC_TERMS, find_definition
from trajcal.charts.report_figure import ReportFigure
from trajcal.charts.svg_map import SvgMap
from trajcal.pipeline.step import STEPS
from trajcal.release.report_context import ReportElement
from trajcal.study import Artifact

_WIDTH_PX = 680  # fits the print area of A4 and Letter
_VALUE_WITH_INTERVAL_PATTERN = re.compile(r"[-+\d.]+ \(.*\)")
_PATH_SETTINGS = {  # only the file name is shown, since directories can be private
    "boundary",
    "capacities",
    "cells",
    "census",
    "model_folder",
    "roads",
    "rules",
    "trained_in",
    "water",
    "zones",
}
_FILE_CONTENT_SETTINGS = {"listed", "rules_text"}  # omitted, since they hold an entire file


@dataclass(frozen=True)
class ReportContent:
    """The content of a report. `findings` is keyed by step title, and `sections` by heading."""

    title: str
    created_at: dt.datetime
    findings: Mapping[str, str]
    disclosure_statement: str
    sections: Mapping[str, Sequence[ReportElement]]


def render_report(report: ReportContent) -> str:
    """Render a report as HTML, followed by a glossary and the settings of its artifacts.

    Args:
        report: The content. All of its text is escaped.
    """
    elements = [element for section in report.sections.values() for element in section]
    sections = {
        name: [element for element in section if not isinstance(element, Artifact)]
        for name, section in report.sections.items()
    }
    appendices = {"Terms": _build_glossary_table(elements), "Settings": _build_settings_table(elements)}
    return _load_template().render(
        report=report,
        findings=pd.DataFrame(report.findings.items(), columns=["Result", "In short"]),
        sections={name: section for name, section in sections.items() if section}
        | {name: [table] for name, table in appendices.items() if not table.empty},
        version=version("trajcal"),
        width_px=_WIDTH_PX,
        plotly_js=get_plotlyjs(),
    )


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trajcal.release"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(format_value=_format_value, render_chart=_render_chart)
    environment.tests.update(
        chart=lambda value: isinstance(value, Figure),
        svg_map=lambda value: isinstance(value, SvgMap),
        table=lambda value: isinstance(value, pd.DataFrame),
        value_with_interval=lambda text: bool(_VALUE_WITH_INTERVAL_PATTERN.fullmatch(text)),
    )
    return environment.get_template("report.html")


def _render_chart(chart: Figure) -> str:
    font = {"family": "system-ui, sans-serif", "color": "#262a34"}
    chart.update_layout(template="plotly_white", width=_WIDTH_PX, font=font)
    return chart.to_html(full_html=False, include_plotlyjs=False, config={"displayModeBar": False})


def _format_value(value: Any) -> str:
    if pd.isna(value):
        return "–"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _build_glossary_table(elements: Sequence[ReportElement]) -> pd.DataFrame:
    """Return the definitions of the report's column headers and axis titles, which the pages show as tooltips."""
    labels: list[Any] = []
    for content in (element.content for element in elements if isinstance(element, ReportFigure)):
        if isinstance(content, pd.DataFrame):
            labels += list(content.columns)
        elif isinstance(content, Figure):
            labels.append(content.layout.xaxis.title.text)
    definitions = {find_definition(str(label)) for label in labels}
    rows = [(term, definition) for term, definition in METRIC_TERMS.items() if definition in definitions]
    return pd.DataFrame(rows, columns=["Term", "Meaning"])


def _build_settings_table(elements: Sequence[ReportElement]) -> pd.DataFrame:
    rows = []
    for artifact in (element for element in elements if isinstance(element, Artifact)):
        settings = {
            name: Path(value).name if name in _PATH_SETTINGS else value
            for name, value in artifact.settings.items()
            if value not in (None, "", [], {}) and name not in _FILE_CONTENT_SETTINGS
        }
        if settings:
            rows.append((STEPS[artifact.kind].title.capitalize(), _format_setting(settings)))
    return pd.DataFrame(rows, columns=["Result", "Made with"])


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name.replace('_', ' ')}: {_format_setting(item)}" for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_format_setting, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value)
