"""A Streamlit server and a Chromium browser, for the page benchmarks and the browser tests."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trajcal.base.directories import get_app_directory
from trajcal.release.authentication import START_TOKEN_VARIABLE, create_ticket

TOKEN = secrets.token_hex(24)
_CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_CHROMIUM_FLAGS += ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]  # Software WebGL, for maps without a GPU.


def find_chromium() -> str | None:
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def launch_chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_CHROMIUM_FLAGS)


@contextmanager
def serve_app(studies_directory: Path, *options: str, **environment: str) -> Iterator[str]:
    """Yield the URL of `streamlit run app.py`, or of `trajcal app` if there are `options`, on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [sys.executable, "-m", "streamlit", "run", "app.py", f"--server.port={port}", "--server.headless=true"]
    if options:
        arguments = [sys.executable, "-m", "trajcal.cli", "app", f"--port={port}", "--no-browser", *options]
    environment = {**os.environ, "TRAJCAL_STUDIES": str(studies_directory), START_TOKEN_VARIABLE: TOKEN, **environment}
    with subprocess.Popen(arguments, cwd=get_app_directory(), env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while not is_port_open(port):
                if server.poll() is not None:
                    raise RuntimeError("The server did not start.")
                time.sleep(0.1)
            yield f"http://localhost:{port}"
        finally:
            server.kill()


def add_auth_cookie(context: Any, url: str) -> None:
    """Add the start token's cookie to a browser context, for a server started by `serve_app`."""
    address = urlsplit(url)
    cookie = {"name": f"trajcal-{address.port}", "value": create_ticket(TOKEN, TOKEN)}
    context.add_cookies([cookie | {"domain": address.hostname, "path": "/"}])


def is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for_script(page: Any) -> None:
    """Wait until the page's Streamlit script has finished running."""
    page.wait_for_selector("h1")
    page.wait_for_selector("[data-testid=stApp][data-test-script-state=notRunning]")
