import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import trajcal
from benchmarks.browser import add_auth_cookie, find_chromium, launch_chromium, serve_app

expect.set_options(timeout=60_000)
_VIEWPORT = {"width": 1366, "height": 1000}


@pytest.fixture(scope="package")
def browser():
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH or in CHROMIUM")
    with launch_chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def populated_study(prepared, city, tmp_path_factory):
    """A study with a result on every page. It is shared between tests, which must not modify it."""
    study = trajcal.Study(shutil.copytree(prepared.path, tmp_path_factory.mktemp("studies") / "filled"))
    for command in (trajcal.count_people, trajcal.score, trajcal.select, trajcal.create_round):
        command(study)
    for model in ("stay", "markov"):
        trajcal.train(study, model=model)
    trajcal.import_counts(study, city / "counts.csv.gz", cells=city / "cells.geojson")
    trajcal.forecast_volumes(study, model="profile", step_minutes=60)
    trajcal.capacity_alerts(study)
    for model in ("majority", "walk"):
        trajcal.forecast(study, model=model)
    return study


@pytest.fixture(scope="package")
def server(populated_study):
    """The URL of an app started on `populated_study`."""
    with serve_app(populated_study.path.parent, TRAJCAL_STUDY=str(populated_study.path)) as url:
        yield url


def is_external_url(url):
    address = urlsplit(url)
    return address.scheme in {"http", "https", "ws", "wss"} and address.hostname.split(".")[-1] != "localhost"


@pytest.fixture
def open_tab(browser):
    """A function that opens a browser tab. Any request to another host is blocked and fails the test.

    Tabs with equal `device` options, which are passed to Playwright's `new_context`, share their cookies.
    """
    contexts, external_urls = {}, []

    def get_context(device):
        if str(device) not in contexts:
            context = contexts[str(device)] = browser.new_context(**{"viewport": _VIEWPORT} | device)
            context.set_default_timeout(60_000)
            context.route(is_external_url, lambda route: (external_urls.append(route.request.url), route.abort()))
        return contexts[str(device)]

    def open_tab(url, signed_in=True, **device):
        context = get_context(device)
        if signed_in:
            add_auth_cookie(context, url)
        page = context.new_page()
        page.on("websocket", lambda socket: external_urls.extend([socket.url] * is_external_url(socket.url)))
        page.goto(url)
        return page

    yield open_tab
    for context in contexts.values():
        context.close()
    assert external_urls == []
