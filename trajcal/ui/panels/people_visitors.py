"""The Visitors view of the People page: people from outside by day, their nights, and where they enter."""

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.charts import palette
from trajcal.charts.people import NON_RESIDENT_LABELS, plot_nights, plot_visitors
from trajcal.people.settings import Grouping
from trajcal.people.steps.sampling import load_period
from trajcal.ui.downloads import render_table_download
from trajcal.ui.panels.people_view import SUPPRESSED_LABEL, PeopleView, load_exact_rows
from trajcal.ui.widgets import render_legend, render_metrics

_PERIOD_GROUPING = Grouping(by="period")


def render_visitors(view: PeopleView) -> None:
    """Render the non-residents of each day and segment, the nights that they spend, and their entries by block.

    Args:
        view: Counts to show, and whether disclosure control is applied to them.
    """
    if not view.people.summary["non_residents"]:
        st.info("No user of this study was classified as a commuter or visitor.", icon=":material/info:")
        return
    means = _load_displayed_rows(view, "visitors", _PERIOD_GROUPING).set_index("segment")["people"]
    if metrics := {
        f"{label} a day": round(means[name]) for name, label in NON_RESIDENT_LABELS.items() if name in means
    }:
        render_metrics(metrics)
    has_nights = load_period(view.people).incidents.id_period_days != 1
    left, right = st.columns([3, 2])
    with left:
        _render_entries(view, _load_displayed_rows(view, "entries", _PERIOD_GROUPING))
    with right:
        view.render_chart(plot_visitors(_load_displayed_rows(view, "visitors", Grouping())), "visitors")
        if has_nights:
            view.render_chart(plot_nights(_load_displayed_rows(view, "nights", Grouping())), "nights")
    if view.people.summary["census"]:
        st.caption("Non-residents get the residents' average weight, which assumes the same market share among them.")
    with st.container(horizontal=True):
        render_table_download(view.study, "Visitors by day", "visitors", run=view.people.id)
        render_table_download(view.study, "Entries", "entries", run=view.people.id, by="period")
        if has_nights:
            render_table_download(view.study, "Nights", "nights", run=view.people.id)


def _load_displayed_rows(view: PeopleView, table: str, grouping: Grouping) -> pd.DataFrame:
    return view.get_displayed_rows(table, load_exact_rows(view, table, grouping))


def _render_entries(view: PeopleView, rows: pd.DataFrame) -> None:
    if not view.check_coordinates():
        return
    block_ids = view.get_zoning().ids
    entries = rows.set_index("block_id")["entries"].reindex(block_ids, fill_value=np.nan if view.as_recipient else 0.0)
    max_entries = max(np.nan_to_num(entries.max()), 1)
    colors = palette.interpolate_colors(np.sqrt(entries.to_numpy(float) / max_entries), palette.SEQUENTIAL_COLORS)
    tooltips = [
        f"{name}: {SUPPRESSED_LABEL.lower() if np.isnan(count) else palette.format_compact_number(count)}"
        for name, count in entries.items()
    ]
    view.render_map([view.build_block_layer(colors, tooltips)], "entries-map")
    steps = np.linspace(0, 1, len(palette.SEQUENTIAL_COLORS))
    labels = map(palette.format_compact_number, max_entries * steps**2)
    legend_items = dict(zip(labels, palette.SEQUENTIAL_COLORS, strict=True))
    suppressed_item = {SUPPRESSED_LABEL: palette.MUTED_COLOR} if view.as_recipient else {}
    render_legend(legend_items | suppressed_item, "Entries in the period, by the block first observed:")
