"""The command that downloads OpenStreetMap roads to a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from trajcal.base.errors import InputError
from trajcal.base.files import write_atomically
from trajcal.blocks.osm import download_roads
from trajcal.blocks.settings import FetchSettings
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine


class FetchRoadsResult(TypedDict):
    file: str
    roads: int
    credit: str  # The attribution that the data's licence requires.


@expose_with_options(FetchSettings)
def fetch_roads(out: str | Path, settings: FetchSettings) -> FetchRoadsResult:
    """Download the roads in a bounding box to a GeoPackage. The server sees the box and this machine's IP address.

    Args:
        out: Output `.gpkg` file, in an existing directory.
        settings: The options, passed as keywords.
    """
    output_path = Path(out).expanduser()
    if output_path.suffix.lower() != ".gpkg" or not output_path.parent.is_dir():
        raise InputError(f"The output must be a .gpkg file in an existing directory; got {output_path}.")
    roads = download_roads(settings)
    with write_atomically(output_path) as temporary_path:
        roads.to_file(temporary_path, layer="roads")
    return {"file": str(output_path), "roads": len(roads), "credit": "© OpenStreetMap contributors, ODbL"}


def format_fetch_roads_result(result: FetchRoadsResult) -> Iterator[OutputLine]:
    """Yield the output of `trajcal fetch-roads`.

    Args:
        result: Result of `fetch_roads`.
    """
    yield "File", result["file"]
    yield "Roads", result["roads"]
    yield "Attribution", result["credit"]
