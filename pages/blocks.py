"""Blocks page: the division of the city into blocks."""

import streamlit as st

from trajcal.blocks.steps import BLOCKS
from trajcal.ui.jobs import has_active_job, warn_if_stale
from trajcal.ui.panels import blocks as panel
from trajcal.ui.shell import render_page

with render_page("Blocks") as study:
    blocks = BLOCKS.get_selected(study)
    if blocks and blocks.summary["source"] == "places":
        st.info("This study holds visits, which bring their own places.")
        st.stop()
    if blocks:
        warn_if_stale(study, BLOCKS, blocks)
        panel.render_blocks(study, blocks)
    else:
        st.info(
            "The blocks are being made." if has_active_job(study) else "This study has no blocks yet. Make them below."
        )
    with st.expander("Make blocks from a map", expanded=blocks is None):
        panel.render_blocks_form(study)
    with st.expander("Fetch roads from OpenStreetMap"):
        panel.render_road_fetch_form(study)
