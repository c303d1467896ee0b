"""trajcal: clean, score and predict from mobile-network location records.

Each command is one function that takes a study directory, and the command's options as keywords. A name's module is
imported when the name is first used, so `import trajcal` loads no third-party library.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trajcal.base import lazy_imports

if TYPE_CHECKING:
    from trajcal.base.errors import InputError as InputError
    from trajcal.base.errors import StaleResultWarning as StaleResultWarning
    from trajcal.base.errors import StudyError as StudyError
    from trajcal.base.errors import TrajcalError as TrajcalError
    from trajcal.blocks.steps.building import build_blocks as build_blocks
    from trajcal.blocks.steps.fetching import fetch_roads as fetch_roads
    from trajcal.blocks.streets import street_blocks as street_blocks
    from trajcal.cleaning.frames import clean_records as clean_records
    from trajcal.cleaning.steps.cleaning import clean as clean
    from trajcal.incidents.steps.editing import find_incidents as find_incidents
    from trajcal.ingest.steps.importing import import_records as import_records
    from trajcal.ingest.steps.validation import Preview as Preview
    from trajcal.ingest.steps.validation import preview as preview
    from trajcal.mobility.frames import find_diaries as find_diaries
    from trajcal.mobility.steps.diaries import diaries as diaries
    from trajcal.mobility.steps.slots import slots as slots
    from trajcal.mobility.steps.slots import split as split
    from trajcal.people.steps.counting import count_people as count_people
    from trajcal.pipeline.cluster import on_cluster as on_cluster
    from trajcal.prediction.conformance import check_network as check_network
    from trajcal.prediction.doctor import doctor as doctor
    from trajcal.prediction.network import Batch as Batch
    from trajcal.prediction.network import Network as Network
    from trajcal.prediction.steps.comparison import Comparison as Comparison
    from trajcal.prediction.steps.comparison import compare as compare
    from trajcal.prediction.steps.forecasting import predict as predict
    from trajcal.prediction.steps.runs import delete_runs as delete_runs
    from trajcal.prediction.steps.runs import label_run as label_run
    from trajcal.prediction.steps.runs import list_runs as list_runs
    from trajcal.prediction.steps.sweep import sweep as sweep
    from trajcal.prediction.steps.training import train as train
    from trajcal.quality.frames import score_records as score_records
    from trajcal.quality.steps.ground_truth import import_truth as import_truth
    from trajcal.quality.steps.scoring import score as score
    from trajcal.quality.steps.selection import select as select
    from trajcal.release.deletion import erase as erase
    from trajcal.release.exporting import export as export
    from trajcal.release.exporting import table as table
    from trajcal.release.inventory import privacy as privacy
    from trajcal.release.report import report as report
    from trajcal.release.retention import retain as retain
    from trajcal.review.steps.rounds import create_round as create_round
    from trajcal.review.steps.rounds import review_desk as review_desk
    from trajcal.review.steps.rounds import review_results as review_results
    from trajcal.simulate.steps.simulation import simulate_city as simulate_city
    from trajcal.study import Artifact as Artifact
    from trajcal.study import Study as Study
    from trajcal.traffic.steps.alerts import capacity_alerts as capacity_alerts
    from trajcal.traffic.steps.alerts import unusual_traffic as unusual_traffic
    from trajcal.traffic.steps.class_forecasts import forecast as forecast
    from trajcal.traffic.steps.classes import predictability as predictability
    from trajcal.traffic.steps.count_import import import_counts as import_counts
    from trajcal.traffic.steps.nowcast import forecast_next_hours as forecast_next_hours
    from trajcal.traffic.steps.population_counts import count_records as count_records
    from trajcal.traffic.steps.volumes import forecast_volumes as forecast_volumes
    from trajcal.workflows.full_run import run as run
    from trajcal.workflows.maintenance import check as check
    from trajcal.workflows.maintenance import prune as prune
    from trajcal.workflows.model_export import export_model as export_model
    from trajcal.workflows.reproduction import reproduce as reproduce
    from trajcal.workflows.status import status as status
    from trajcal.workflows.study_management import change_timezone as change_timezone
    from trajcal.workflows.study_management import delete_study as delete_study
    from trajcal.workflows.study_management import remove as remove
    from trajcal.workflows.study_management import rename_study as rename_study
    from trajcal.workflows.study_management import sources as sources
    from trajcal.workflows.updating import update as update
else:
    _API = lazy_imports.parse_lazy_imports(globals())
    __all__ = sorted(_API)

    def __getattr__(name: str) -> Any:
        if name not in _API:
            raise AttributeError(f"module 'trajcal' has no attribute {name!r}")
        importlib.import_module("trajcal.catalog")  # registers every step before any command runs
        return lazy_imports.resolve_import(_API[name])

    def __dir__() -> list[str]:
        return __all__
