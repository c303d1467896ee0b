"""Dashboard components: the only package that imports Streamlit or pydeck."""
