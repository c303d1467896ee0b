"""A helper process of `trajcal app` that opens the browser once the server accepts connections."""

import html
import socket
import sys
import tempfile
import time
import webbrowser
from contextlib import suppress
from pathlib import Path

_TIMEOUT_S = 60


def is_listening(address: str, port: int) -> bool:
    """Return whether a TCP connection is accepted within one second.

    Args:
        address: The host address.
        port: The TCP port.
    """
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True


def open_when_ready(link: str, address: str, port: int) -> None:
    """Wait for the server, and open its link through a private redirect file, because command lines are world-readable.

    Args:
        link: The dashboard's URL, with its token.
        address: The address that the server listens on.
        port: The server's port.
    """
    deadline = time.monotonic() + _TIMEOUT_S
    while not is_listening(address, port):
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)
    with tempfile.TemporaryDirectory() as directory:
        page = Path(directory) / "trajcal.html"
        page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">', encoding="utf-8")
        webbrowser.open(page.as_uri())
        time.sleep(_TIMEOUT_S)


if __name__ == "__main__":
    link, address, port = sys.stdin.read().split()
    with suppress(KeyboardInterrupt):
        open_when_ready(link, address, int(port))
