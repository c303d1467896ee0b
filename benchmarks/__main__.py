"""Run the benchmarks and print Markdown tables. Install the compared libraries with: pip install ".[dev,peers]"."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.harness import BenchmarkContext, Tables
from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.release.writers import to_markdown

if TYPE_CHECKING:
    from benchmarks.blocks import benchmark_blocks_speed
    from benchmarks.calibration import benchmark_scorer, benchmark_weighting
    from benchmarks.cleaning import benchmark_cleaning_accuracy, benchmark_cleaning_speed, benchmark_gps_error
    from benchmarks.diaries import benchmark_diaries_accuracy, benchmark_segments
    from benchmarks.importing import benchmark_counts, benchmark_records
    from benchmarks.incidents import benchmark_incident_detection
    from benchmarks.interfaces import benchmark_steps
    from benchmarks.pages import benchmark_first_run, benchmark_interactions
    from benchmarks.people import benchmark_flow_speed, benchmark_scale
    from benchmarks.prediction import benchmark_check_ins, benchmark_days_ahead, benchmark_models
    from benchmarks.scale import benchmark_commands, benchmark_serial_share, benchmark_updates
    from benchmarks.scoring import benchmark_correlations
    from benchmarks.traffic import benchmark_classes, benchmark_province, benchmark_volumes
else:
    bind_lazy_imports(globals())  # A suite then needs only the libraries that it compares.

SUITES: dict[str, Callable[[BenchmarkContext], Tables]] = {
    "import": benchmark_records,
    "import-counts": benchmark_counts,
    "incidents": benchmark_incident_detection,
    "cleaning": benchmark_cleaning_accuracy,
    "gps": benchmark_gps_error,
    "diaries": benchmark_diaries_accuracy,
    "segments": benchmark_segments,
    "cleaning-speed": benchmark_cleaning_speed,
    "blocks": benchmark_blocks_speed,
    "people": benchmark_scale,
    "people-speed": benchmark_flow_speed,
    "scoring": benchmark_correlations,
    "models": benchmark_models,
    "check-ins": benchmark_check_ins,
    "days-ahead": benchmark_days_ahead,
    "paper-scorer": benchmark_scorer,
    "calibration": benchmark_weighting,
    "traffic": benchmark_classes,
    "volumes": benchmark_volumes,
    "province": benchmark_province,
    "scale": benchmark_commands,
    "new-day": benchmark_updates,
    "serial-share": benchmark_serial_share,
    "interfaces": benchmark_steps,
    "pages": benchmark_interactions,
    "first-run": benchmark_first_run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"By default all: {', '.join(SUITES)}")
    parser.add_argument("--work", type=Path, help="Cache directory for simulated cities (up to 20 GB).")
    parser.add_argument("--data", type=Path, help="Optional directory of public data; see docs/benchmarks.md.")
    args = parser.parse_args()
    if unknown_suites := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {unknown_suites.pop()}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = BenchmarkContext(
            (args.work or Path(temporary_directory)).absolute(), args.data and args.data.absolute()
        )
        for name in args.suites or SUITES:
            print(f"## {name}\n", flush=True)
            for table in SUITES[name](context):
                print(to_markdown(iter([table])), flush=True)


if __name__ == "__main__":
    main()
