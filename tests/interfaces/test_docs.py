"""Runs the commands and examples of the docs unchanged."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.main import get_command

from tests.support import ROOT, make_day_records, run_cli
from trajcal.charts import glossary
from trajcal.cli import build_app
from trajcal.cli.reference import format_reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def test_the_walk_through(tmp_path):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "".join(read_code_blocks(ROOT / "docs/walk-through.md", "sh"))
    process = subprocess.run(
        ["bash", "-e", "-c", script], cwd=tmp_path, env=os.environ | path, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    assert "rnn + consistency" in process.stdout and (tmp_path / "report.html").stat().st_size > 1e6
    assert pd.read_csv(tmp_path / "od.csv")["trips"].sum() > 0


def test_the_python_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    exec("".join(read_code_blocks(ROOT / "docs/python.md", "python")), namespace)
    assert namespace["blocks"].crs == 4326 and len(namespace["scores"]) == 60
    assert any(verdict.startswith("LastTwo + consistency") for verdict in namespace["comparison"].verdicts)
    assert namespace["scored"]["event"].equals(namespace["raw"]["event"]) and len(namespace["diaries"].trips) > 60
    assert namespace["ahead"].summary["users"] == 60


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_link_exists(page):
    text, root = page.read_text(encoding="utf-8"), get_command(build_app())
    for line in re.findall(r"(?:^|`|= |\w )trajcal ([a-z][^`\n]*--[^`\n]*)", text.replace("\\\n", ""), re.M):
        tokens, command = line.split(), root
        while hasattr(command, "commands") and tokens[0] in command.commands:
            command = command.commands[tokens.pop(0)]
        valid_flags = {name for option in command.params for name in (*option.opts, *option.secondary_opts)} | {
            "--help"
        }
        assert {token for token in tokens if token.startswith("--")} <= valid_flags, line
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_reference_page_is_current():
    assert (ROOT / "docs/reference.md").read_text(encoding="utf-8") == format_reference()
    assert (ROOT / "docs/glossary.md").read_text(encoding="utf-8") == glossary.render_glossary()


def test_step_added_in_three_files_reaches_the_command_line(village, tmp_path):
    package = shutil.copytree(
        ROOT / "trajcal", tmp_path / "source/trajcal", ignore=shutil.ignore_patterns("__pycache__")
    )
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    additions = re.findall(r"^`(mobility/\S+)`[^\n]*:\n\n```python\n(.*?)^```", page, re.S | re.M)
    assert len(additions) == 3
    for relative_path, code in additions:
        with (package / relative_path).open("a", encoding="utf-8") as file:
            file.write(code)
    environment = os.environ | {"PYTHONPATH": str(package.parent), "NUMBA_DISABLE_JIT": "1"}

    def run_modified_copy(*arguments):
        process = run_cli(*arguments, cwd=tmp_path, env=environment)
        assert process.returncode == 0, process.stderr
        return process.stdout

    assert "Find the busy days." in run_modified_copy("--help")
    assert run_modified_copy("busy", village.path, "--min-records", 72) == "Busy days  2\n"
    make_day_records("2024-03-06", ["ann", "bo", "cy", "di"]).to_csv(tmp_path / "day.csv", index=False)
    run_modified_copy("update", village.path, "day.csv")
    assert re.search(r"busy +current", run_modified_copy("status", village.path))
    assert village.get_selected("busy").read_frame("days")["records"].tolist() == [72, 72, 96]
