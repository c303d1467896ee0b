"""The package as users install it, outside the checkout. Dependencies are borrowed from the test's environment."""

import os
import site
import socket
import subprocess
import sys

import pytest

from benchmarks.browser import is_port_open
from tests.support import ROOT, TIMEZONE, wait_until

RENDER_PAGE_SCRIPT = """
import sys
from streamlit.testing.v1 import AppTest
app = AppTest.from_file(sys.argv[1], default_timeout=120).switch_page("pages/blocks.py")
app.session_state["role"] = "analyst"
app.run()
print(app.title[0].value, len(app.exception))
"""


def run_process(*arguments, **options):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_has_its_pages_settings_and_sample(source, city, tmp_path):
    pip, environment = [sys.executable, "-m", "pip"], tmp_path / "env"
    if source == "wheel":
        run_process(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        package = next(tmp_path.glob("trajcal-*.whl"))
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    run_process(sys.executable, "-m", "venv", "--without-pip", environment)
    run_process(*pip, "install", "--no-deps", "--ignore-installed", "--prefix", environment, package)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    command, sample = [environment / "bin/python", environment / "bin/trajcal"], packages / "trajcal/_app/data_samples"
    assert run_process(
        command[0], "-c", "import trajcal.base.directories as d; print(d.get_sample_directory())", cwd=tmp_path
    ).strip() == str(sample)
    assert sum(path.stat().st_size for path in sample.iterdir()) < 13e6
    assert {path.name for path in (sample.parent / "pages").glob("*.py")} == {
        path.name for path in ROOT.glob("pages/*.py")
    }

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(
        [*command, "app", "--port", str(port), "--no-browser"], cwd=tmp_path, stdout=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(lambda: is_port_open(port) or server.poll() is not None)
            assert server.poll() is None
        finally:
            server.kill()
    page_environment = os.environ | {"TRAJCAL_STUDY": str(tmp_path / "empty"), "TRAJCAL_STUDIES": str(tmp_path)}
    page_output = run_process(
        command[0], "-c", RENDER_PAGE_SCRIPT, sample.parent / "app.py", cwd=tmp_path, env=page_environment
    )
    assert page_output.split() == ["Blocks", "0"]
    assert (sample / "study.tar.xz").is_file()
    assert "gatherUsageStats = false" in (sample.parent / ".streamlit/config.toml").read_text()
    if source == "wheel":
        files = [city / "records.csv.gz", "--towers", city / "towers.csv", "--timezone", TIMEZONE]
        assert "routine" in run_process(*command, "run", "study", *files, cwd=tmp_path)
