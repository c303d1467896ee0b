import os
import shutil

import pytest

import trajcal
from tests.support import ROOT, TIMEZONE, TOWERS, make_day_records

os.environ["TRAJCAL_PRECOMPILE"] = "0"  # background compilation would compete with the tests for the cores
_SLOW_TEST_FILES = ("test_end_to_end.py", "test_docs.py", "test_installation.py", "test_distributed.py")


def pytest_collection_modifyitems(items):
    """Schedule the slowest tests first, so that parallel workers finish at about the same time."""
    items.sort(key=lambda item: (item.path.parent.name != "browser", item.path.name not in _SLOW_TEST_FILES))


@pytest.fixture(scope="session")
def city(tmp_path_factory):
    """A simulated city of 80 people and 8 days."""
    directory = tmp_path_factory.mktemp("city") / "files"
    trajcal.simulate_city(directory, users=80, days=8, seed=3)
    return directory


@pytest.fixture(scope="session")
def prepared(city, tmp_path_factory):
    """A shared study of `city` with blocks, cleaned records and slots. Tests that modify it use `study` instead."""
    path = tmp_path_factory.mktemp("prepared") / "study"
    trajcal.import_records(path, city / "records.csv.gz", towers=city / "towers.csv", timezone=TIMEZONE)
    trajcal.build_blocks(path, roads=city / "roads.geojson", count=40)
    trajcal.slots(path)
    return trajcal.Study(path)


@pytest.fixture
def study(prepared, tmp_path):
    return trajcal.Study(shutil.copytree(prepared.path, tmp_path / "study"))


@pytest.fixture
def open_page(monkeypatch, tmp_path):
    """A function that runs a page without a browser, as an analyst, on a study or its path, with URL `params`."""
    from streamlit.testing.v1 import AppTest

    from trajcal.ui.widgets import get_page_path

    monkeypatch.setenv("TRAJCAL_STUDIES", str(tmp_path / "studies"))

    def open_page(name, study=None, /, **params):
        if study:
            monkeypatch.setenv("TRAJCAL_STUDY", str(getattr(study, "path", study)))
        app = AppTest.from_file(ROOT / "app.py", default_timeout=120).switch_page(get_page_path(name))
        app.session_state["role"] = "analyst"
        app.query_params.update(params)
        assert not app.run().exception, app.exception
        return app

    return open_page


@pytest.fixture
def write(tmp_path):
    def write_file(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.fixture(scope="session")
def prepared_village(tmp_path_factory):
    directory = tmp_path_factory.mktemp("village")
    for date in ("2024-03-04", "2024-03-05"):
        make_day_records(date).to_csv(directory / f"{date}.csv", index=False)
        trajcal.import_records(directory / "study", directory / f"{date}.csv", towers=TOWERS, timezone=TIMEZONE)
    trajcal.clean(directory / "study", method="rules")
    return directory


@pytest.fixture
def village(prepared_village, tmp_path):
    """A study of three users and two days, cleaned by the rules. Each day's source file is in its parent directory."""
    return trajcal.Study(shutil.copytree(prepared_village, tmp_path / "village") / "study")
