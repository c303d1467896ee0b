"""OpenStreetMap files, and road downloads from a mock Overpass server on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import geopandas as gpd
import pytest
import shapely

import trajcal
from trajcal import InputError
from trajcal.blocks.readers import read_roads, read_water

NODES = {1: (120, 30), 2: (120.01, 30), 3: (120.02, 30), 4: (120.02, 30.01), 5: (120.01, 30.01), 6: (120, 30.01)}
ROAD = {"highway": "primary", "name": "High Street"}
ERROR_PAGE = b'<html><p><strong style="color:#FF0000">Error</strong>: runtime error: &quot;out of memory&quot;</p>'
WAYS = {10: ([1, 2, 3, 4], ROAD), 11: ([4, 5, 6, 1], ROAD), 12: ([2, 5], ROAD)}
BOX = {"west": 119.99, "south": 29.99, "east": 120.03, "north": 30.02}
OVERPASS_RESPONSE = {
    "elements": [{"type": "node", "id": node, "lon": lon, "lat": lat} for node, (lon, lat) in NODES.items()]
    + [{"type": "way", "id": way, "nodes": nodes, "tags": tags} for way, (nodes, tags) in WAYS.items()]
}


def make_osm_xml(ways, sign=1, order=list):
    elements = [f'<node id="{sign * node}" lon="{lon}" lat="{lat}"/>' for node, (lon, lat) in NODES.items()]
    for way, (nodes, tags) in ways.items():
        children = [f'<nd ref="{sign * node}"/>' for node in nodes] + [
            f'<tag k="{k}" v="{v}"/>' for k, v in tags.items()
        ]
        elements.append(f'<way id="{sign * way}">{"".join(children)}</way>')
    return f'<?xml version="1.0"?><osm version="0.6">{"".join(order(elements))}</osm>'


@pytest.mark.parametrize(("sign", "order"), [(1, list), (1, reversed), (-1, list)])
def test_osm_xml_is_read_in_any_element_order(write, sign, order):
    ways = WAYS | {12: ([2, 5], ROAD | {"tunnel": "yes"}), 13: ([1, 4], {"railway": "rail"})}
    roads = read_roads(write("town.osm", make_osm_xml(ways, sign, order)))
    assert sorted(zip(roads.count_coordinates(), roads["cuts"], strict=True)) == [(2, False), (4, True), (4, True)]


def test_water_is_chosen_by_its_tags(write):
    ways = WAYS | {
        20: ([1, 2, 5, 1], {"natural": "water"}),
        21: ([2, 3, 4, 2], {"natural": "wood"}),
        22: ([3, 6], {"waterway": "river"}),
        24: ([1, 98, 99, 1], {"natural": "water"}),  # Clipped to one point by the extract.
        23: ([1, 4], {"waterway": "ditch"}),
    }
    water = read_water(write("town.osm", make_osm_xml(ways)))
    assert shapely.bounds(water).round(2).tolist() == [[120, 30, 120.01, 30.01], [120, 30, 120.02, 30.01]]
    assert shapely.get_dimensions(water).tolist() == [2, 1]
    with pytest.raises(InputError, match="holds no water"):
        read_water(write("dry.osm", make_osm_xml(WAYS)))


def test_coastline_is_water_and_a_canal_in_a_tunnel_is_not(write):
    ways = WAYS | {20: ([1, 2], {"natural": "coastline"}), 21: ([3, 6], {"waterway": "canal", "tunnel": "flooded"})}
    water = read_water(write("port.osm", make_osm_xml(ways)))
    assert shapely.bounds(water).round(2).tolist() == [[120, 30, 120.01, 30]]


def test_zones_without_a_polygon_are_counted(tmp_path):
    collection = shapely.GeometryCollection([shapely.box(120.1, 30, 120.2, 30.1), shapely.Point(120, 31)])
    collapsed = shapely.Polygon([(120, 30), (120.1, 30), (120, 30)])
    geometries = [shapely.box(120, 30, 120.1, 30.1), collection, None, shapely.Point(120, 30), collapsed]
    gpd.GeoDataFrame({"name": list("abcde")}, geometry=geometries, crs=4326).to_file(tmp_path / "zones.geojson")
    summary = trajcal.build_blocks(tmp_path / "study", zones=tmp_path / "zones.geojson").summary
    assert summary["blocks"] == 2 and "3 features" in summary["notes"][0]


@pytest.fixture
def delays_s():
    return []


@pytest.fixture
def fetch(tmp_path, monkeypatch, delays_s):
    """A function that downloads from a mock server with the given HTTP statuses. Other connections fail the test."""
    monkeypatch.setattr("trajcal.blocks.osm.time", SimpleNamespace(sleep=delays_s.append))
    monkeypatch.setenv("no_proxy", "*")
    pending_responses = []

    class OverpassHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, response = pending_responses.pop(0)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            if status == 503:
                self.send_header("Retry-After", "45")
            self.end_headers()
            self.wfile.write(response if isinstance(response, bytes) else json.dumps(response).encode())

    def fetch_with_statuses(*statuses, response=OVERPASS_RESPONSE):
        pending_responses.extend((status, response) for status in statuses)
        try:
            return trajcal.fetch_roads(tmp_path / "r.gpkg", server=f"http://127.0.0.1:{server.server_port}", **BOX)
        finally:
            assert not pending_responses

    def resolve_host(host, port, *arguments, getaddrinfo=socket.getaddrinfo):
        assert (host, port) == server.server_address
        return getaddrinfo(host, port, *arguments)

    with HTTPServer(("127.0.0.1", 0), OverpassHandler) as server:
        monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield fetch_with_statuses
        server.shutdown()


def test_fetch_waits_as_long_as_a_busy_server_asks(fetch, delays_s, tmp_path):
    assert fetch(429, 503, 200)["roads"] == 3
    assert delays_s == [0, 30, 45]
    assert set(gpd.read_file(tmp_path / "r.gpkg")["name"]) == {"High Street"}
    assert trajcal.build_blocks(tmp_path / "study", roads=tmp_path / "r.gpkg").summary["blocks"] == 2


@pytest.mark.parametrize(
    ("statuses", "response", "message"),
    [
        ((429, 504, 429), OVERPASS_RESPONSE, "busy 3 times"),
        ((302,), OVERPASS_RESPONSE, "status 302"),
        ((200,), OVERPASS_RESPONSE | {"remark": "runtime error"}, "incomplete response"),
        ((200,), "a web page", "invalid Overpass response"),
        ((406,), b"Not Acceptable", "refuses this client"),
        ((200,), ERROR_PAGE, 'reported an error: runtime error: "out of memory"'),
        ((400,), ERROR_PAGE, "status 400: runtime error"),
        ((200,), json.dumps(OVERPASS_RESPONSE).encode()[:100], "cut off"),
    ],
)
def test_failed_fetch_raises_and_writes_no_file(fetch, tmp_path, statuses, response, message):
    with pytest.raises(InputError, match=message):
        fetch(*statuses, response=response)
    assert not (tmp_path / "r.gpkg").exists()
