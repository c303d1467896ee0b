"""`trajcal app` behind a TLS proxy and with a custom tile server. Both are local test servers."""

import io
import json
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
from PIL import Image
from playwright.sync_api import expect

import trajcal
from benchmarks.browser import serve_app, wait_for_script
from tests.browser.actions import MAP_SELECTOR, download_file, open_sidebar_page
from tests.support import wait_until

HOST = "analysis.localhost"  # Browsers resolve every subdomain of localhost to the loopback address.
TOKEN = "analyst-0123456789"
TILE_COLOR = (0, 200, 0)


@contextmanager
def run_server(server):
    """Serve in a background thread and yield the port."""
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield server.server_address[1]
        server.shutdown()


class TileRequestHandler(BaseHTTPRequestHandler):
    """Serves a map style and single-colour tiles."""

    def do_GET(self):
        tile = io.BytesIO()
        Image.new("RGB", (256, 256), TILE_COLOR).save(tile, "png")
        source = {"type": "raster", "tiles": [f"http://{self.headers['Host']}/{{z}}/{{x}}/{{y}}.png"], "tileSize": 256}
        style = {"version": 8, "sources": {"s": source}, "layers": [{"id": "s", "type": "raster", "source": "s"}]}
        self.send_response(200)
        self.send_header("Access-Control-Allow-Origin", "*")
        self.end_headers()
        self.wfile.write(json.dumps(style).encode() if "style.json" in self.path else tile.getvalue())

    def log_message(self, *args):
        pass


def create_tls_proxy(app_port, directory):
    """Create a proxy that terminates TLS with a self-signed certificate and forwards bytes, preserving `Host`."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    arguments = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={HOST}"]
    subprocess.run([*arguments, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def forward_bytes(connection, *_):
        with (
            suppress(OSError),
            context.wrap_socket(connection, server_side=True) as browser,
            socket.create_connection(("127.0.0.1", app_port)) as app,
        ):
            while True:
                source = browser if browser.pending() else select.select([browser, app], [], [])[0][0]
                if not (data := source.recv(65_536)):
                    return
                (app if source is browser else browser).sendall(data)

    return socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward_bytes)


def compute_tile_pixel_share(image_file):
    pixels = np.asarray(Image.open(image_file).convert("RGB"), int)
    return (np.abs(pixels - TILE_COLOR).sum(axis=2) < 30).mean()


def test_sign_in_behind_tls_proxy_with_custom_basemap(open_tab, populated_study, tmp_path):
    with run_server(ThreadingHTTPServer(("127.0.0.1", 0), TileRequestHandler)) as tile_port:
        options = [str(populated_study.path), "--host", HOST, "--tiles", f"http://localhost:{tile_port}/style.json"]
        with (
            serve_app(tmp_path, *options, TRAJCAL_TOKEN=TOKEN) as url,
            run_server(create_tls_proxy(urlsplit(url).port, tmp_path)) as port,
        ):
            page = open_tab(f"https://{HOST}:{port}/data", signed_in=False, ignore_https_errors=True)
            page.get_by_role("textbox", name="Access token").fill(f"{TOKEN} ")
            page.get_by_role("button", name="Sign in").click()
            expect(page.get_by_text("Row counts by file")).to_be_visible()
            wait_for_script(page)
            page.reload()
            expect(page.get_by_text("Row counts by file")).to_be_visible()
            [cookie] = [cookie for cookie in page.context.cookies() if cookie["name"].startswith("trajcal")]
            assert cookie["secure"] and TOKEN not in cookie["value"]
            report = download_file(page, page.get_by_role("button", name="Report for the operator"))
            assert "Intake report on filled" in report.read_text(encoding="utf-8")

            open_sidebar_page(page, "Blocks")
            expect(page.get_by_text("The basemap comes from localhost")).to_be_visible()
            wait_until(
                lambda: compute_tile_pixel_share(io.BytesIO(page.locator(MAP_SELECTOR).first.screenshot())) > 0.1, 60
            )
            saved_image = download_file(page, page.get_by_role("button", name="Save image"))
            assert (
                compute_tile_pixel_share(saved_image) == 0
                and (np.asarray(Image.open(saved_image).convert("L")) < 230).mean() > 0.2
            )

            wait_until(lambda: trajcal.privacy(populated_study)["releases"][0]["table"] == "image", 60)

            second_tab = open_tab(f"https://{HOST}:{port}/data", signed_in=False, ignore_https_errors=True)
            expect(second_tab.get_by_text("Row counts by file")).to_be_visible()
            page.get_by_role("button", name="Sign out").click()
            expect(page.get_by_role("textbox", name="Access token")).to_be_visible()
            second_tab.get_by_role("link", name="Privacy").click()
            expect(second_tab.get_by_role("textbox", name="Access token")).to_be_visible()
            wait_for_script(page)
            page.reload()
            expect(page.get_by_role("textbox", name="Access token")).to_be_visible()
