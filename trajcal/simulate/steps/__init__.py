"""Declaration of the simulate command."""

from typing import TYPE_CHECKING, TypedDict

from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.pipeline.command import Argument, Command
from trajcal.simulate.settings import SimulateSettings

if TYPE_CHECKING:
    from trajcal.simulate.steps.simulation import format_simulation_result, simulate_city
else:
    bind_lazy_imports(globals())


class SimulationResult(TypedDict):
    folder: str
    users: int
    towers: int
    records: int
    wrong_tower_share: float  # of records whose serving site is not the one with the strongest mean signal
    timezone: str


SIMULATE = Command(
    "simulate",
    simulate_city,
    "Generate a synthetic city with ground truth.",
    SimulateSettings,
    (Argument("folder", "out", "A new or empty directory."),),
    format_result=format_simulation_result,
)
