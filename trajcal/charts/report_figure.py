"""The captioned figure that report sections yield."""

from typing import NamedTuple

import pandas as pd
from plotly.graph_objects import Figure

from trajcal.charts.svg_map import SvgMap


class ReportFigure(NamedTuple):
    """A chart, table, map or row of maps, with its caption."""

    content: Figure | pd.DataFrame | SvgMap | list[SvgMap]
    caption: str
