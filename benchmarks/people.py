"""Present population and flows: time and memory by size, and origin-destination throughput against TransBigData."""

import pandas as pd

import trajcal
from benchmarks.harness import BenchmarkContext, Tables, measure_call, measure_command


def _prepare_study(context: BenchmarkContext, user_count: int) -> trajcal.Study:
    city = context.get_city(user_count)
    study = context.import_city(city)
    trajcal.build_blocks(study, roads=city / "roads.geojson", count=700)
    trajcal.clean(study)
    return study


def benchmark_scale(context: BenchmarkContext) -> Tables:
    """Measure seconds, with peak gigabytes in brackets."""
    columns = {}
    for user_count in (2_500, 25_000, 250_000):
        study = _prepare_study(context, user_count)
        times = {"people": measure_command("people", study.path)}
        for name in ("population", "flows"):
            times[f"export {name}"] = measure_command(
                "export", study.path, name, context.work_directory / "table.parquet"
            )
        size = f"{trajcal.privacy(study)['records'] / 1e6:.0f}M records"
        columns[size] = {step: f"{seconds:.1f} ({gigabytes:.1f})" for step, (seconds, gigabytes) in times.items()}
    yield pd.DataFrame(columns).reset_index(names="Command")


def benchmark_flow_speed(context: BenchmarkContext) -> Tables:
    """Aggregate the same trips to the same blocks over the entire period. TransBigData puts each end in one block."""
    import transbigdata

    study = _prepare_study(context, 2_500)
    trajcal.count_people(study)
    trips = trajcal.table(study, "trips", individual=True)
    blocks = trajcal.table(study, "blocks")[["block_id", "geometry"]]
    names = {"origin_lon": "slon", "origin_lat": "slat", "destination_lon": "elon", "destination_lat": "elat"}
    ends = trips[list(names)].rename(columns=names)
    methods = {
        "trajcal": lambda: trajcal.table(study, "flows", by="period", individual=True),
        "TransBigData": lambda: transbigdata.odagg_shape(ends.copy(), blocks),
    }
    rates = {name: round(len(trips) / measure_call(method, repeat_count=3)[1]) for name, method in methods.items()}
    yield pd.Series(rates, name="Trips per CPU second").rename_axis("Tool").reset_index()
