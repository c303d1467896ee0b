import shutil

import pytest

from tests.people import town as town_data


@pytest.fixture(scope="session")
def counted_town(tmp_path_factory):
    return town_data.build_town_study(tmp_path_factory.mktemp("town") / "study")


@pytest.fixture
def town(counted_town, tmp_path):
    return shutil.copytree(counted_town, tmp_path / "town")
