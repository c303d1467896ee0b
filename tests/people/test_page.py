import pandas as pd
import pytest

import trajcal
from tests.people.town import ZONE_NAMES


def test_recipient_toggle_shows_released_values(open_page, town):
    app = open_page("People", town, view="Commuting")
    assert app.dataframe[0].value[["home", "people"]].to_numpy().tolist() == [["west", 30], ["east", 1]]
    displayed = app.toggle(key="recipient").set_value(True).run().dataframe[0].value
    assert displayed["people"].tolist() == trajcal.table(town, "commuting")["people"].tolist()


@pytest.mark.parametrize(
    "params",
    [
        {"colour": "Against a usual day", "recipient": "true"},
        {"view": "Flows", "departure": "8", "purpose": "work", "recipient": "true"},
        {"view": "Flows", "purpose": "other"},
        {"view": "Travel", "recipient": "true"},
        {"view": "Hand over", "table": "population", "by": "day", "districts": "2"},
    ],
)
def test_query_parameters_render_without_logging_a_release(open_page, town, params):
    assert not open_page("People", town, **params).error
    assert trajcal.privacy(town)["releases"] == []


def test_the_census_view_states_coverage(open_page, town):
    trajcal.count_people(
        town, census=pd.DataFrame({"zone": ZONE_NAMES[:2], "residents": [1_000, 1_000]}), hidden_trips=False
    )
    app = open_page("People", town, view="Census")
    assert "50 users represent the 2,000 residents" in app.markdown[0].value and "10% of them" in app.markdown[0].value
    assert "lacks 1 block" in app.warning[0].value


def test_privacy_page_erases_and_lists_releases_without_user_ids(open_page, town):
    trajcal.table(town, "trips", individual=True, recipient="Office")
    app = open_page("Privacy", town)
    app.text_input[0].set_value("loner")
    next(button for button in app.button if button.label == "Erase permanently").click().run()
    assert app.metric[0].value == "50"
    _, releases, erasures = (table.value for table in app.dataframe)
    assert releases[["Form", "Recipient"]].to_numpy().tolist() == [["Individuals, under pseudonyms", "Office"]]
    assert erasures["Users"].tolist() == [1] and "loner" not in erasures.to_string()


def test_district_flows_render_without_recounting(open_page, town, monkeypatch):
    monkeypatch.setattr("trajcal.ui.panels.people_statistics.choose_flow_line_districts", lambda blocks: 1)
    monkeypatch.setattr(
        "trajcal.people.steps.exports.aggregate_all_shards", lambda *_: pytest.fail("the shards were aggregated again")
    )
    captions = [caption.value for caption in open_page("People", town, view="Flows").caption]
    assert any("or more of the total" in caption for caption in captions)
