"""The Data page: preview, column mapping, uploads and study management."""

import pytest

import trajcal
from tests.ingest.samples import RECORDS_CSV, make_records
from tests.support import ROOT, TIMEZONE, find_by_label
from trajcal.ingest.table import open_table
from trajcal.ui.panels.importing import build_masked_preview


@pytest.fixture
def data_page(import_file, open_page, monkeypatch, tmp_path):
    """A function that opens a Data page view on a study with towers. Jobs are recorded in `started`, not run."""
    (tmp_path / "studies").mkdir()
    import_file(None, study="studies/mine")
    monkeypatch.setenv("TRAJCAL_DATA", str(tmp_path))
    monkeypatch.setattr("trajcal.ui.jobs.submit_job", lambda study, title, calls, **_: open_view.started.extend(calls))

    def open_view(view):
        return open_page("Data", study="mine", view=view)

    open_view.started = []
    return open_view


def test_row_number_blocks_import_until_user_column_is_selected(data_page, write):
    write("numbered.csv", make_records().rename(columns={"user_id": "anon"}).to_csv(index_label="id"))
    app = data_page("Import")
    find_by_label(app.text_input, "Records: or a path").set_value("numbered.csv").run()
    assert "row number" in app.error[0].value and app.button(key="import").disabled
    find_by_label(app.selectbox, "User").set_value((1,)).run()
    assert not app.error and find_by_label(app.metric, "Users").value == "6"
    assert "46000" not in app.dataframe[0].value.to_string()
    app.button(key="import").click().run()
    # the page switches from the form to the result
    assert app.query_params["view"] in ("Intake report", ["Intake report"])
    [(command, values)] = data_page.started
    assert (command, values["column"]["user"]) == ("import", "anon")


def test_upload_is_deleted_when_removed_from_form(data_page, tmp_path):
    def list_uploads():
        return [path.name for path in tmp_path.glob("studies/mine/unfinished/upload-*/*")]

    app = data_page("Import")
    for name in ("first.csv", "second.csv"):
        find_by_label(app.file_uploader, "Records").set_value([(name, RECORDS_CSV.encode(), "text/csv")]).run()
        assert list_uploads() == [name]
    find_by_label(app.file_uploader, "Records").set_value(None).run()
    assert list_uploads() == []


def test_symlink_cannot_escape_data_directory(data_page, tmp_path):
    (tmp_path / "delivery").mkdir()
    (tmp_path / "delivery/link.csv").symlink_to(ROOT / "pyproject.toml")
    app = data_page("Import")
    find_by_label(app.text_input, "Records: or a path").set_value("delivery").run()
    assert "must stay inside" in app.error[0].value


def test_remove_rename_and_delete_controls(data_page, tmp_path):
    app = data_page("Files")
    find_by_label(app.selectbox, "File to remove").set_value("towers.csv").run()
    find_by_label(app.button, "Remove").click().run()
    assert data_page.started == [("remove", {"source": "towers.csv", "with_ratings": False})]
    app = data_page("Study")
    find_by_label(app.text_input, "New name").set_value("ours")
    find_by_label(app.button, "Rename").click().run()
    assert trajcal.sources(tmp_path / "studies/ours")["timezone"] == TIMEZONE
    find_by_label(app.text_input, "Type the study's name to confirm").set_value("mine")
    find_by_label(app.button, "Delete the study").click().run()
    assert "nothing was deleted" in app.error[0].value and (tmp_path / "studies/ours").exists()


def test_first_rows_mask_id_like_values(write):
    table = open_table(write("a.csv", "who,imei,when,cell_id,type\n46000123,3567,2019-01-14 08:00,12,4600012345\n"))
    displayed = build_masked_preview(table, {"time": [2], "tower": [0]}).iloc[0].tolist()
    assert displayed == ["•" * 8, "•" * 4, "2019-01-14 08:00", "12", "•" * 10]
