"""User navigation on the Trajectories page: sort orders, paging and lookup by id."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.blocks.steps import BLOCKS, BlocksSummary
from trajcal.ingest.steps import RecordsSummary
from trajcal.mobility.codes import COMMUTER, DAY_VISITOR, MACHINE, OVERNIGHT_VISITOR, SEGMENTS, THROUGH
from trajcal.mobility.steps import DiariesSummary
from trajcal.mobility.steps.inspection import find_user_number
from trajcal.quality.steps import SCORES, ScoresSummary
from trajcal.study import Artifact, Study
from trajcal.ui import cache
from trajcal.ui.widgets import render_error, render_url_choice

_REPRESENTATIVE_ORDER = "Representative users first"
_HOME_BLOCK_ORDER = "Living in a block"
_SEGMENT_BY_ORDER = {
    "Commuters": COMMUTER,
    "Overnight visitors": OVERNIGHT_VISITOR,
    "Day visitors": DAY_VISITOR,
    "Through traffic": THROUGH,
    "Machines": MACHINE,
}
# Sort key of each order, ascending.
_SORT_KEYS: dict[str, Callable[[pd.DataFrame], Any]] = {
    _REPRESENTATIVE_ORDER: lambda users: -_score_representativeness(users),
    "Noisiest first": lambda users: -_compute_smoothed_noise_share(users),
    "Cleanest first": lambda users: _compute_smoothed_noise_share(users),
    "Lowest score first": lambda users: users["score"],
    "Highest score first": lambda users: -users["score"],
    "Most active first": lambda users: -users["records"],
    "Most trips first": lambda users: -users["trips"],
    _HOME_BLOCK_ORDER: lambda users: -_compute_smoothed_noise_share(users),
    **dict.fromkeys(_SEGMENT_BY_ORDER, lambda users: -users["records"]),
    "At random": lambda users: np.random.default_rng(0).random(len(users)),
}


def _compute_smoothed_noise_share(users: pd.DataFrame) -> pd.Series:
    # Smoothed, so that users with very few records do not rank first.
    return (users["changed"] + 1) / (users["records"] + 20)


def _score_representativeness(users: pd.DataFrame) -> pd.Series:
    """Score highest the resident workers with a noise share near the upper quartile and a median radius of gyration."""
    noise_share = _compute_smoothed_noise_share(users)
    median_gyration_km = users["gyration_km"].median() + 0.1
    gyration_similarity = np.exp(-np.abs(np.log((users["gyration_km"] + 0.1) / median_gyration_km)))
    anchor_weight = (1 + users["work"].ge(0)) * (1 + users["home_confidence"].fillna(0))
    return anchor_weight * gyration_similarity * (1 - (noise_share - noise_share.quantile(0.75)).abs())


@cache.cache_results(8)
def _sort_users(
    diaries: Artifact[DiariesSummary],
    scores: Artifact[ScoresSummary] | None,
    blocks: Artifact[BlocksSummary] | None,
    order: str,
    home_block: int,
) -> np.ndarray:
    users = cache.load_user_profiles(diaries, scores, blocks)
    if order == _HOME_BLOCK_ORDER:
        users = users[users["home_block"] == home_block]
    elif order in _SEGMENT_BY_ORDER:
        users = users[users["segment"] == _SEGMENT_BY_ORDER[order]]
    return users.index.to_numpy()[np.argsort(np.asarray(_SORT_KEYS[order](users)), kind="stable")]


def rank_representative_users(diaries: Artifact[DiariesSummary]) -> np.ndarray:
    """Return all user indices, with typical commuters whose records are noisy first.

    Args:
        diaries: Diaries that provide the user profiles.
    """
    return _sort_users(diaries, None, None, _REPRESENTATIVE_ORDER, -1)


def _set_url_user(user: int) -> None:
    st.query_params["user"] = str(user)
    st.query_params.pop("day", None)


def render_user_selector(study: Study, diaries: Artifact[DiariesSummary]) -> int:
    """Render the sort order, paging and lookup controls, and return the selected user index.

    Args:
        study: Study whose scores and blocks enable additional sort orders.
        diaries: Diaries that provide the user profiles.
    """
    scores = SCORES.get_current(study)
    blocks = BLOCKS.get_current(study)
    user_counts = diaries.summary["segments"] | {SEGMENTS[MACHINE]: diaries.summary["machines"]}
    is_unavailable = {order: not user_counts.get(SEGMENTS[segment]) for order, segment in _SEGMENT_BY_ORDER.items()}
    is_unavailable[_HOME_BLOCK_ORDER] = not blocks
    is_unavailable |= dict.fromkeys(("Lowest score first", "Highest score first"), not scores)
    orders = [order for order in _SORT_KEYS if not is_unavailable.get(order)]
    with st.container(horizontal=True, vertical_alignment="bottom"):
        order = render_url_choice(st.selectbox, "Go through users", "order", orders, width=220)
        home_block = -1
        if blocks and order == _HOME_BLOCK_ORDER:
            block_ids = cache.load_geometries(blocks, "blocks")["block_id"].tolist()
            home_block = render_url_choice(
                st.selectbox, "Home block", "home", range(len(block_ids)), format_func=block_ids.__getitem__, width=160
            )
        users = _sort_users(diaries, scores, blocks, order, home_block)
        if not len(users):
            st.info("No user has a home in this block.")
            st.stop()
        user = _get_requested_user((study.path, order, home_block), default=int(users[0]))
        rank = int(np.argmax(users == user))
        previous_user = users[rank - 1]
        next_user = users[(rank + 1) % len(users)]
        st.button(
            "Previous", icon=":material/chevron_left:", on_click=_set_url_user, args=(previous_user,), disabled=not rank
        )
        st.button("Next", icon=":material/chevron_right:", on_click=_set_url_user, args=(next_user,))
        _render_id_lookup(diaries.load_parent("records"))
        if users[rank] == user:
            st.caption(f"{rank + 1:,} of {len(users):,}", width="content")
    return user


def _get_requested_user(listing: tuple[Path, str, int], default: int) -> int:
    """Return the user index in the URL, or `default` if it is invalid or `listing` has just changed."""
    url_user = st.query_params.get("user", "")
    has_listing_changed = (
        st.session_state.get("listing", listing) != listing and st.session_state.get("listed-user") == url_user
    )
    user = int(url_user) if url_user.isdecimal() and len(url_user) < 10 and not has_listing_changed else default
    st.query_params["user"] = st.session_state["listed-user"] = str(user)
    st.session_state["listing"] = listing
    return user


def _render_id_lookup(records: Artifact[RecordsSummary]) -> None:
    with st.popover("Find by id", icon=":material/search:"), st.form("by-id", clear_on_submit=True, border=False):
        user_id = st.text_input("The operator's id", type="password", autocomplete="off")
        if st.form_submit_button("Find"):
            try:
                _set_url_user(find_user_number(records, user_id))
                st.rerun()
            except InputError as error:
                render_error(str(error))
