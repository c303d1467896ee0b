"""The simulate command."""

from collections.abc import Iterator
from pathlib import Path

from trajcal.base.errors import InputError
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.simulate.output import ZONE, write_city
from trajcal.simulate.settings import SimulateSettings
from trajcal.simulate.steps import SimulationResult


@expose_with_options(SimulateSettings)
def simulate_city(folder: str | Path, settings: SimulateSettings) -> SimulationResult:
    """Write the records, towers, roads, traffic counts and ground truth of a synthetic city.

    Args:
        folder: Output directory, which must be new or empty.
        settings: The options, passed as keywords.
    """
    directory = Path(folder).expanduser()
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty. Specify a new or empty directory.")
    directory.mkdir(parents=True, exist_ok=True)
    totals = write_city(directory, settings)
    return {
        "folder": str(directory),
        "users": settings.users,
        "towers": totals.tower_count,
        "records": totals.record_count,
        "wrong_tower_share": round(totals.wrong_site_count / max(totals.record_count, 1), 4),
        "timezone": ZONE,
    }


def format_simulation_result(result: SimulationResult) -> Iterator[OutputLine]:
    """Yield the output of `trajcal simulate`.

    Args:
        result: The result of `simulate_city`.
    """
    yield f"Wrote a synthetic city to {result['folder']}"
    yield "Users", result["users"]
    yield "Towers", result["towers"]
    yield "Records", result["records"]
    yield "Records at a wrong site", f"{result['wrong_tower_share']:.1%}"
    yield "Time zone", result["timezone"]
