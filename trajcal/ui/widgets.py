"""Widgets shared by the pages."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import streamlit as st
from plotly.graph_objects import Figure

from trajcal.base.formatting import format_count
from trajcal.base.settings import replace_flags
from trajcal.catalog import COMMANDS
from trajcal.charts import svg_map
from trajcal.charts.glossary import DOMAIN_TERMS, find_definition
from trajcal.release.writers import escape_markdown
from trajcal.study import Study

SAMPLE_STUDY_NAME = "sample"
PAGES = {
    "Overview": ("home", "What is the status of this study?"),
    "Data": ("database", "Which rows were imported, and which were rejected?"),
    "Blocks": ("grid_view", "How is the city divided?"),
    "Trajectories": ("route", "Where did the phones really go?"),
    "People": ("groups", "Who is where, and who travels where?"),
    "Quality": ("verified", "Which users' records are reliable?"),
    "Review": ("rate_review", "Do reviewers agree with the scores?"),
    "Runs": ("play_circle", "What is being trained?"),
    "Compare": ("leaderboard", "Which model predicts the next place best, and does calibration help?"),
    "Traffic": ("cell_tower", "How much traffic is expected, and which cells will exceed capacity?"),
    "Privacy": ("shield", "What does this study store, and what has been exported?"),
}
_MAX_LISTED_USERS = 200
_ROW_HEIGHT_PX = 35


def get_page_path(name: str) -> str:
    """Return the path of a page's script, relative to the app's root.

    Args:
        name: Page name, a key of `PAGES`.
    """
    return "app.py" if name == "Overview" else f"pages/{name.lower()}.py"


def is_synthetic(study: Study) -> bool:
    """Return whether a study contains simulated data.

    Args:
        study: Study shown on the page.
    """
    return bool(study.manifest.get("synthetic")) or st.session_state["study"] == SAMPLE_STUDY_NAME


def render_page_link(page_name: str, label: str, **params: object) -> None:
    """Render a link to a page of the current study.

    Args:
        page_name: Target page, a key of `PAGES`.
        label: Link text, as Markdown.
        **params: Additional URL query parameters.
    """
    query_params = {"study": st.session_state["study"]} | {key: str(value) for key, value in params.items()}
    st.page_link(get_page_path(page_name), label=label, icon=":material/arrow_forward:", query_params=query_params)


def render_error(message: str) -> None:
    """Render an error message, with each `--flag` replaced by the label of its widget.

    Args:
        message: Plain-text message worded for the command line.
    """
    message = replace_flags(message, lambda name: f"“{name.replace('_', ' ').capitalize()}”")
    st.error(escape_markdown(message), icon=":material/error:")


def get_url_option[Choice](parameter: str, options: Sequence[Choice], default: Choice | None = None) -> Choice:
    """Return the option that a URL query parameter selects.

    Args:
        parameter: Name of the query parameter, whose value is compared with `str(option)`.
        options: Valid options.
        default: Returned if no option matches. If None, the first option is returned.
    """
    url_value = st.query_params.get(parameter)
    return next((option for option in options if str(option) == url_value), options[0] if default is None else default)


def render_url_choice[Choice](
    widget: Callable[..., Any], label: str, parameter: str, options: Sequence[Choice], **widget_options: Any
) -> Choice:
    """Render a single-choice widget whose value is synchronized with a URL query parameter.

    Args:
        widget: Streamlit function, such as `st.selectbox` or `st.segmented_control`.
        label: Widget label.
        parameter: Name of the query parameter.
        options: Options to choose from.
        **widget_options: Passed to `widget`, except `default`, the option used if the URL selects none, and
            `on_change`, a callback run after the URL is updated.

    Returns:
        The selected option.
    """
    key = f"choice-{parameter}"
    on_change = widget_options.pop("on_change", lambda: None)
    clicked_key = f"{key}-clicked"
    if st.session_state.pop(clicked_key, False) and st.session_state.get(key) is not None:
        # The rerun that the click interrupted may have restored its older URL.
        st.query_params[parameter] = str(st.session_state[key])
    url_option = get_url_option(parameter, options, widget_options.pop("default", None))
    # An unconditional write would undo a pending click.
    if key not in st.session_state or st.session_state[key] != url_option:
        st.session_state[key] = url_option

    def update_url() -> None:
        if st.session_state[key] is not None:
            st.query_params[parameter] = str(st.session_state[key])
            st.session_state[clicked_key] = True
            on_change()

    return widget(label, options, key=key, on_change=update_url, **widget_options)


def render_view_selector(*names: str, parameter: str = "view") -> str:
    """Render a tab-like selector and return the selected name. Unlike with `st.tabs`, only that view is computed.

    Args:
        *names: View names. The first is the default.
        parameter: URL query parameter that stores the selection.
    """
    return render_url_choice(
        st.segmented_control, parameter.title(), parameter, names, label_visibility="collapsed", required=True
    )


def render_metrics(values: Mapping[str, object]) -> None:
    """Render a row of metrics. Labels that are in the glossary get a tooltip.

    Args:
        values: Metric values by label. Integers get thousands separators.
    """
    for column, (label, value) in zip(st.columns(len(values)), values.items(), strict=True):
        column.metric(
            label, f"{value:,}" if isinstance(value, int) else str(value), help=find_definition(label), border=True
        )


def build_column_tooltips(table: pd.DataFrame) -> dict[str, Any]:
    """Build a `column_config` that adds a tooltip to each column that is in the glossary.

    Args:
        table: Table whose column names are looked up.
    """
    return {
        name: st.column_config.Column(help=definition) for name in table if (definition := find_definition(str(name)))
    }


def render_chart(
    figure: Figure, key: str | None = None, *, selectable: bool = False, savable: bool = True
) -> list[dict[str, Any]]:
    """Render a Plotly figure.

    Args:
        figure: Figure to render.
        key: Widget key.
        selectable: Whether clicking a point selects it and reruns the page.
        savable: Whether to offer a PNG export. Reviewers never get one.

    Returns:
        The selected points. Empty unless `selectable` is set.
    """
    image_options = {"filename": "chart", "scale": 2}
    config: dict[str, Any] = {
        "modeBarButtons": [["toImage"]],
        "displaylogo": False,
        "toImageButtonOptions": image_options,
    }
    if not savable or st.session_state.get("role") == "reviewer":
        config = {"displayModeBar": False}
    if not selectable:
        st.plotly_chart(figure, key=key, config=config)
        return []
    event = st.plotly_chart(figure, key=key, config=config, on_select="rerun", selection_mode="points")
    return list(event["selection"]["points"])


def render_legend(items: Mapping[str, str], title: str = "") -> None:
    """Render a colour legend.

    Args:
        items: Hex colours by label.
        title: Text shown before the swatches.
    """
    st.html(svg_map.render_legend(items, title))


def render_selectable_table(table: pd.DataFrame, key: str, **dataframe_options: Any) -> pd.Series | None:
    """Render a table with single-row selection.

    Args:
        table: Rows to show.
        key: Widget key.
        **dataframe_options: Passed to `st.dataframe`. `height` is treated as a maximum, in pixels.

    Returns:
        The selected row, or None.
    """
    dataframe_options["column_config"] = build_column_tooltips(table) | dataframe_options.get("column_config", {})
    if dataframe_options.get("height", 0) > _ROW_HEIGHT_PX * (len(table) + 1):
        del dataframe_options["height"]
    event = st.dataframe(
        table, hide_index=True, on_select="rerun", selection_mode="single-row", key=key, **dataframe_options
    )
    return next((table.iloc[row] for row in event["selection"]["rows"] if row < len(table)), None)


def render_user_table(users: pd.DataFrame, key: str) -> None:
    """Render a table of users in which selecting a row opens that user on the Trajectories page.

    Args:
        users: Table indexed by user index. The first 200 rows are shown.
        key: Widget key.
    """
    prefix = f"The first {_MAX_LISTED_USERS} of " if len(users) > _MAX_LISTED_USERS else ""
    st.caption(f"{prefix}{format_count(len(users), 'user')}. Tick one to open their map.")
    displayed_users = users.head(_MAX_LISTED_USERS).reset_index(names="User")
    user_column = st.column_config.NumberColumn("User in this study", format="No. %d", help=DOMAIN_TERMS["User"])
    float_columns = {
        name: st.column_config.NumberColumn(format="%.2f", help=find_definition(name))
        for name in displayed_users.select_dtypes(float)
    }
    row = render_selectable_table(displayed_users, key, height=250, column_config={"User": user_column} | float_columns)
    if row is not None:
        query_params = {"study": st.session_state["study"], "user": str(int(row["User"]))}
        st.switch_page(get_page_path("Trajectories"), query_params=query_params)


def render_command_line(study: Study, name: str, values: Mapping[str, Any] | None = None) -> None:
    """Render the command line that is equivalent to a page's action.

    Args:
        study: Study shown on the page.
        name: Command name.
        values: Option values by name.
    """
    st.caption("Equivalent command")
    line = COMMANDS[name].format_command_line({"study": study.path, **(values or {})})
    line = re.sub(re.escape(str(study.path / "unfinished")) + r".upload-\w+.", "", line)  # Upload paths are temporary.
    st.code(line, language=None, wrap_lines=True)
