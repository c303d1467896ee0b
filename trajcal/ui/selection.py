"""A selection shared by several maps, charts, tables and pills. The last click sets it and clears the other widgets."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import streamlit as st


class _SelectionValue(NamedTuple):
    # Identifies a new click. `items` cannot, as a map resends its selected objects whenever their colour changes.
    indices: Any
    items: Any


@dataclass
class _SelectionState:
    active_widget: str | None = None  # The widget that was clicked last.
    value: _SelectionValue = field(default_factory=lambda: _SelectionValue(None, None))
    reset_counts: Counter[str] = field(default_factory=Counter)

    @property
    def identity(self) -> tuple[str | None, Any]:
        return self.active_widget, self.value.indices


class SharedSelection:
    """Mutually exclusive selection across widgets.

    Create it before any of its widgets is rendered, and render each with the key from `get_key`. Streamlit stores a
    selection per widget and cannot clear that of a map or chart, so a widget that loses the selection gets a new key.

    Args:
        name: Name under which the state is stored in the session.
        *widgets: Names of the participating widgets.
    """

    def __init__(self, name: str, *widgets: str) -> None:
        self._name = name
        self._state: _SelectionState = st.session_state.setdefault(f"selection-{name}", _SelectionState())
        self._clicked: dict[str, Any] = {}
        self._deselected: dict[str, Any] = {}
        state = self._state
        values = {widget: _parse_widget_state(st.session_state.get(self.get_key(widget))) for widget in widgets}
        changed_widgets = [
            widget for widget, value in values.items() if value.items and (widget, value.indices) != state.identity
        ]
        if changed_widgets:
            if state.active_widget != changed_widgets[0]:
                self.clear_selection()
            state.active_widget = changed_widgets[0]
            state.value = values[changed_widgets[0]]
            self._clicked[changed_widgets[0]] = state.value.items
        elif state.active_widget and not values[state.active_widget].items:
            if self.get_key(state.active_widget) in st.session_state:  # Otherwise the user has left the widget's view.
                self._deselected[state.active_widget] = state.value.items
            state.active_widget = None

    def get_key(self, widget: str) -> str:
        """Return the current Streamlit key of a widget.

        Args:
            widget: Widget name.
        """
        return f"{self._name}-{widget}-{self._state.reset_counts[widget]}"

    def get_selected_items(self, widget: str) -> Any:
        """Return a widget's selected rows, points, map objects or pill, or None unless it was clicked last.

        Args:
            widget: Widget name.
        """
        return self._state.value.items if self._state.active_widget == widget else None

    def get_clicked_items(self, widget: str) -> Any:
        """Return a widget's selected items in the rerun that the click triggered, and None in later reruns.

        Args:
            widget: Widget name.
        """
        return self._clicked.get(widget)

    def get_deselected_items(self, widget: str) -> Any:
        """Return the items that a second click deselected in this rerun, or None.

        Args:
            widget: Widget name.
        """
        return self._deselected.get(widget)

    def clear_selection(self) -> None:
        """Clear the selection of the widget that was clicked last."""
        state = self._state
        if state.active_widget:
            state.reset_counts[state.active_widget] += 1
        state.active_widget = None


def _parse_widget_state(state: Any) -> _SelectionValue:
    """Extract the selection from the state of pills, a map, a chart or a table."""
    if not isinstance(state, dict):
        return _SelectionValue(state, state)
    selection = state["selection"]
    if "objects" in selection:
        return _SelectionValue(
            dict(selection["indices"]), [row for rows in selection["objects"].values() for row in rows]
        )
    if "points" in selection:
        return _SelectionValue(list(selection["point_indices"]), list(selection["points"]))
    return _SelectionValue(list(selection["rows"]), list(selection["rows"]))
