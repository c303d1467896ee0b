"""Plotly figures and SVG maps built from plain tables. They do not import Streamlit, so the report reuses them."""
