"""Street blocks compared with momepy's enclosures."""

from pathlib import Path

import geopandas as gpd
import momepy
import pandas as pd

import trajcal
from benchmarks.harness import BenchmarkContext, Tables, measure_call, measure_command


def _format_sliver_share(polygons: gpd.GeoDataFrame) -> str:
    projected = polygons.to_crs(polygons.estimate_utm_crs())
    return f"{((projected.area < 10_000) | (2 * projected.area / projected.length < 25)).mean():.0%}"


def benchmark_blocks_speed(context: BenchmarkContext) -> Tables:
    for path in (*context.find_public_data("roads/wuhan.parquet"), context.get_city(25_000) / "roads.geojson"):
        yield _compare_with_momepy(context, path)


def _compare_with_momepy(context: BenchmarkContext, path: Path) -> pd.DataFrame:
    roads = gpd.read_parquet(path) if path.suffix == ".parquet" else gpd.read_file(path)
    roads, study = roads.to_crs(roads.estimate_utm_crs()), context.reset_study("study")
    enclosures = momepy.enclosures(roads)
    rows = [
        (
            "momepy enclosures, in memory",
            measure_call(lambda: momepy.enclosures(roads), 2)[0],
            len(enclosures),
            _format_sliver_share(enclosures),
        )
    ]
    for name, options in (
        ("trajcal blocks", ("--roads", path, "--count", 700)),
        ("trajcal blocks, another count", ("--count", 500)),
    ):
        seconds = measure_command("blocks", study.path, *options)[0]
        rows.append((name, seconds, len(blocks := trajcal.table(study, "blocks")), _format_sliver_share(blocks)))
    return pd.DataFrame(rows, columns=[f"{path.name}, {len(roads):,} roads", "Seconds", "Polygons", "Slivers"]).round(1)
