from tests.people.conftest import counted_town, town  # noqa: F401
