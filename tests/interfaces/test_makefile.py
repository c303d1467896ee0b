"""How the Makefile finds Python and maintains the virtual environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")
VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture
def checkout(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    return tmp_path


def write_executable(path, script):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def create_environment(checkout):
    search_path = os.pathsep.join([str(checkout / "shims"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {"PATH": search_path, "HOME": str(checkout)}
    command = ["make", ".venv/pyvenv.cfg"]
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)


def test_missing_interpreter_is_reported_and_the_environment_is_kept(checkout):
    (checkout / ".python-version").write_text("3.99\n")
    write_executable(checkout / ".venv/bin/python", "echo 3.11")
    (checkout / ".venv/pyvenv.cfg").touch()
    process = create_environment(checkout)
    assert process.returncode and "pyenv install 3.99" in process.stderr
    assert (checkout / ".venv/bin/python").exists()


def test_environment_of_another_version_is_rebuilt_once_despite_a_failing_shim(checkout):
    write_executable(checkout / f"shims/python{VERSION}", "exit 127")
    write_executable(checkout / ".venv/bin/python", "echo 3.11")
    (checkout / ".venv/pyvenv.cfg").touch()
    assert "Creating .venv" in create_environment(checkout).stdout
    assert f"version = {VERSION}." in (checkout / ".venv/pyvenv.cfg").read_text()
    assert "Creating" not in create_environment(checkout).stdout
