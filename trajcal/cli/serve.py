"""The `trajcal app` command, which runs the Streamlit server."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trajcal.base.directories import get_app_directory
from trajcal.base.errors import InputError
from trajcal.cli import open_browser
from trajcal.release import authentication


def serve_dashboard(
    study: Annotated[Path | None, Argument(help="The study to open. By default, the sample city.")] = None,
    port: Annotated[int, Option(help="The port to listen on.")] = 8501,
    data: Annotated[
        Path | None, Option(help="The directory that paths typed on a page must be in. Default: the working directory.")
    ] = None,
    address: Annotated[
        str, Option(help="The address to listen on. A non-loopback address needs TRAJCAL_TOKEN.")
    ] = "127.0.0.1",
    host: Annotated[list[str] | None, Option(help="A host name under which other machines reach this one.")] = None,
    tiles: Annotated[
        str | None, Option(help="A basemap's style URL. Its server learns which areas you look at.")
    ] = None,
    browser: Annotated[bool, Option(help="Open a browser.")] = True,
) -> None:
    """Open the dashboard. The printed link contains the access token for your studies."""
    if authentication.is_shared(address) and not authentication.get_configured_tokens():
        raise InputError("A shared server needs sign-in. Set TRAJCAL_TOKEN to a secret of 16 characters or more.")
    if data and not data.is_dir():
        raise InputError(f"--data: {data} is not a directory.")
    if open_browser.is_listening(address, port):  # the link would send its token to the process on that port
        raise InputError(f"Port {port} is in use. Choose another with --port.")
    variables = {
        "TRAJCAL_STUDY": study and study.absolute(),
        "TRAJCAL_DATA": data and data.absolute(),
        "TRAJCAL_TILES": tiles,
    }
    os.environ.update({name: str(value) for name, value in variables.items() if value})

    link = (
        f"http://{host[0] if host else 'localhost'}:{port}/"
        if authentication.is_shared(address)
        else authentication.build_start_url(port)
    )
    print(f"Open trajcal at {link}", flush=True)
    if browser:
        _start_browser(link, address, port)
    hosts = dict.fromkeys(["localhost", "127.0.0.1", address, *(host or [])])
    arguments = ["run", str(get_app_directory() / "app.py"), f"--server.port={port}", f"--server.address={address}"]
    arguments += [f"--server.allowedHosts={name}" for name in hosts]
    arguments += [f"--browser.serverAddress={host[0]}"] if host else []
    arguments += ["--server.headless=true", "--logger.hideWelcomeMessage=true"]
    # The server runs in this process. On Windows, `os.execv` would start a new process that Ctrl+C does not reach.
    sys.argv = ["streamlit", *arguments]
    runpy.run_module("streamlit", run_name="__main__")


def _start_browser(link: str, address: str, port: int) -> None:
    opener = subprocess.Popen([sys.executable, "-P", open_browser.__file__], stdin=subprocess.PIPE, text=True)
    assert opener.stdin
    with opener.stdin:
        opener.stdin.write(f"{link} {address} {port}")
