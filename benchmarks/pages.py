"""Page timings in Chromium: warm interactions on a small study and on a million users, and the first start."""

import contextlib
import statistics
import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

import trajcal
from benchmarks.browser import add_auth_cookie, launch_chromium, serve_app, wait_for_script
from benchmarks.harness import TIMEZONE, BenchmarkContext, Tables
from trajcal.pipeline.jobs import cancel_job, list_jobs, submit_job
from trajcal.traffic.steps import FORECAST
from trajcal.workflows.precompilation import read_signatures

_VIEWS = {
    "": ["Overview"],
    "data": ["Intake report", "Incidents", "Files"],
    "blocks": ["Blocks"],
    "trajectories": ["One user", "Hot spots"],
    "people": ["Through the day", "Flows", "Commuting", "Travel", "Hand over"],
    "quality": ["Scores", "After cleaning", "What scores follow", "Test selection"],
    "review": ["Results"],
    "runs": ["Runs"],
    "compare": ["Table", "Breakdowns", "Two models", "Days ahead"],
    "traffic": ["Volumes", "Alerts", "Unusual", "Classes", "Maps", "Rules", "Predictability", "Cells and counts"],
    "privacy": ["Privacy"],
}
# Simulated people, and the number of phones that each person's records are split among.
_SIZES = ((1_000, 1), (42_000, 25))


def _prepare_study(context: BenchmarkContext, user_count: int, phones_per_user: int) -> trajcal.Study:
    """Build a study with results for every page. Each person's records are split among `phones_per_user` phones."""
    city, study = (
        context.get_city(user_count, 3),
        trajcal.Study(context.work_directory / f"pages-{user_count * phones_per_user}"),
    )
    if not (study.exists and FORECAST.get_selected(study)):
        records = pd.read_parquet(city / "records.parquet")
        phone = np.random.default_rng(0).integers(phones_per_user, size=len(records))
        records["user_id"] = records["user_id"].factorize()[0] * phones_per_user + phone
        trajcal.import_records(study, records, towers=city / "towers.csv", timezone=TIMEZONE)
        trajcal.build_blocks(study, roads=city / "roads.geojson", count=700)
        for step in (trajcal.count_people, trajcal.score, trajcal.create_round):
            step(study)
        trajcal.select(study, min_training_days=1, min_hours=3)
        for model in ("markov", "own-markov"):
            trajcal.train(study, model=model)
        trajcal.predict(study)
        trajcal.import_counts(study, city / "counts.csv.gz", cells=city / "cells.geojson")
        trajcal.capacity_alerts(study)
        trajcal.predictability(study)
        trajcal.forecast(study)
    return study


class _PageMeter:
    """Records the script time that the server reports, and the bytes that it sends."""

    def __init__(self, page: Any) -> None:
        self.page, self.sent_bytes = page, 0
        self.seconds: list[float] = []
        page.on("websocket", lambda socket: socket.on("framereceived", self._record_frame))

    def _record_frame(self, frame: bytes) -> None:
        self.sent_bytes += len(frame)
        with contextlib.suppress(Exception):
            if (message := ForwardMsg.FromString(frame)).HasField(
                "page_profile"
            ) and not message.page_profile.is_fragment_run:
                self.seconds.append(message.page_profile.exec_time / 1e6)

    def measure_action(self, action: Any) -> tuple[float, float]:
        self.sent_bytes, self.seconds = 0, []
        action()
        while not self.seconds:
            self.page.wait_for_timeout(50)
        wait_for_script(self.page)
        if self.page.get_by_test_id("stException").count():
            raise RuntimeError(f"{self.page.url} failed")
        return sum(self.seconds), self.sent_bytes / 1e6


def benchmark_interactions(context: BenchmarkContext) -> Tables:
    """Measure server seconds (median of three warm runs), with the megabytes of an uncached load in brackets."""
    columns = {}
    for user_count, phones_per_user in _SIZES:
        study, timings = _prepare_study(context, user_count, phones_per_user), {}
        # Streamlit reports script times only with usage statistics enabled. The route below blocks their upload.
        environment = {"STREAMLIT_BROWSER_GATHER_USAGE_STATS": "true"}
        with (
            serve_app(context.work_directory / "none", TRAJCAL_STUDY=str(study.path), **environment) as url,
            launch_chromium() as browser,
        ):
            page = browser.new_page(viewport={"width": 1366, "height": 300})
            add_auth_cookie(page.context, url)
            page.route(lambda address: not address.startswith(url), lambda route: route.abort())
            meter = _PageMeter(page)
            for path, view in ((path, view) for path, views in _VIEWS.items() for view in views):
                sent_mb = meter.measure_action(partial(page.goto, f"{url}/{path}?view={view}"))[1]
                timings[view] = f"{_measure_warm_runs(meter, partial(page.keyboard.press, 'r')):.2f} ({sent_mb:.1f})"
            meter.measure_action(partial(page.goto, f"{url}/trajectories"))
            click_next = page.get_by_role("button", name="Next").click
            timings["Next user"] = f"{_measure_warm_runs(meter, click_next):.2f}"
            job = submit_job(study, "Load", [("train", {"model": "deepmove"})])
            while list_jobs(study, 1)[0].stage != "Training":
                time.sleep(0.2)
            timings["Next user, while a job trains"] = f"{_measure_warm_runs(meter, click_next):.2f}"
            cancel_job(study, job)
        columns[f"{study.list_artifacts('records')[0].summary['users']:,} users"] = timings
    yield pd.DataFrame(columns).reset_index(names="View")


def _measure_warm_runs(meter: _PageMeter, action: Any) -> float:
    meter.page.wait_for_timeout(1_500)  # The browser shares this machine's cores, so let it finish rendering.
    return statistics.median(meter.measure_action(action)[0] for _ in range(3))


def benchmark_first_run(context: BenchmarkContext) -> Tables:
    """Measure seconds from `streamlit run app.py` to each page, with no sample study and no compiled kernel."""
    rows = []
    with launch_chromium() as browser:
        for index, page_path in enumerate(_VIEWS):
            studies = context.reset_study("first-run").path
            cache = context.reset_study(f"kernels-{index}").path
            page = browser.new_page()
            page.set_default_timeout(120_000)
            start_time = time.monotonic()
            with serve_app(studies, NUMBA_CACHE_DIR=str(cache), TRAJCAL_PRECOMPILE="1") as url:
                page.goto(f"{url}/{page_path}")
                wait_for_script(page)
                page_ready_s = time.monotonic() - start_time
                page.close()
                while len(list(cache.glob("*/precompilation/*/*"))) < len(read_signatures()):  # a marker per kernel
                    time.sleep(0.2)
                rows.append((page_path or "overview", round(page_ready_s, 1), round(time.monotonic() - start_time)))
    yield pd.DataFrame(rows, columns=["First page", "Page complete", "Kernels compiled"])
