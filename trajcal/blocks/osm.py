"""Download of OpenStreetMap roads from an Overpass server, the only host that this module contacts."""

import html
import http.client
import json
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from importlib.metadata import version
from typing import Any

import geopandas as gpd
import numpy as np
import shapely

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.projection import METERS_PER_DEGREE
from trajcal.blocks.settings import FetchSettings

MAX_AREA_KM2 = 10_000
MAX_ATTEMPT_COUNT = 3
DEFAULT_RETRY_DELAY_S = 30  # If a busy server sends no Retry-After header.
_MAX_RETRY_DELAY_S = 300
_KEPT_TAGS = ("highway", "name", "oneway", "bridge", "tunnel")
_RETRYABLE_STATUSES = {429, 502, 503, 504}
_TIMEOUT_S = 180


def download_roads(settings: FetchSettings) -> gpd.GeoDataFrame:
    """Download the roads in a bounding box, as lines in WGS 84 with the tags in `_KEPT_TAGS`.

    Args:
        settings: Bounding box in degrees, and the server's URL.
    """
    _validate_bounding_box(settings)
    box = f"{settings.south},{settings.west},{settings.north},{settings.east}"
    response_body = _send_query(settings.server, f"[out:json][timeout:{_TIMEOUT_S}];(way[highway]({box});>;);out;")
    try:
        return _parse_roads(json.loads(response_body), settings.server)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, json.JSONDecodeError) and response_body.lstrip().startswith(b"{"):
            raise _make_truncation_error(settings.server) from error
        if reason := _extract_error_text(response_body):
            raise InputError(f"{settings.server} reported an error: {reason}") from error
        raise InputError(f"{settings.server} returned an invalid Overpass response. Check --server.") from error


def _validate_bounding_box(box: FetchSettings) -> None:
    km_per_degree = METERS_PER_DEGREE / 1_000
    width_km = (box.east - box.west) * np.cos(np.radians(box.south)) * km_per_degree
    height_km = (box.north - box.south) * km_per_degree
    if width_km <= 0 or height_km <= 0 or width_km * height_km > MAX_AREA_KM2:
        raise InputError(
            f"The box must have --west < --east and --south < --north, and cover under {MAX_AREA_KM2:,} km²; "
            f"got longitudes {box.west} to {box.east} and latitudes {box.south} to {box.north}."
        )


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Rejects redirects, which could lead to a server that the analyst did not specify."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def _send_query(server: str, query: str) -> bytes:
    url = server.rstrip("/").removesuffix("/interpreter") + "/interpreter"
    headers = {"User-Agent": f"trajcal/{version('trajcal')}", "Accept": "application/json, */*"}
    request = urllib.request.Request(url, urllib.parse.urlencode({"data": query}).encode(), headers)
    delay_s = 0
    for attempt in range(MAX_ATTEMPT_COUNT):
        progress.report_progress(f"Waiting {delay_s} s for the busy server" if attempt else "Fetching roads")
        time.sleep(delay_s)
        try:
            with urllib.request.build_opener(_NoRedirectHandler).open(request, timeout=_TIMEOUT_S + 20) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            with error:
                if error.code not in _RETRYABLE_STATUSES:
                    raise _make_status_error(server, error) from error
            retry_after = error.headers.get("Retry-After", "")
            delay_s = int(retry_after) if retry_after.isdecimal() else DEFAULT_RETRY_DELAY_S
            if delay_s > _MAX_RETRY_DELAY_S:
                raise InputError(f"{server} is busy. Try again in {delay_s:,} s, or name another --server.") from error
        except http.client.IncompleteRead as error:
            raise _make_truncation_error(server) from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"{server} cannot be reached: {str(error)[:150]}") from error
    raise InputError(f"{server} was busy {MAX_ATTEMPT_COUNT} times in a row. Try later, or name another --server.")


def _make_status_error(server: str, error: urllib.error.HTTPError) -> InputError:
    if error.code in (403, 406):
        return InputError(
            f"{server} refuses this client (HTTP status {error.code}), which public servers do under load or by their "
            "usage policy. Try later, name another --server, or download an extract of the region."
        )
    reason = _extract_error_text(error.read(65_536))
    return InputError(
        f"{server} returned HTTP status {error.code}" + (f": {reason}" if reason else ". Check --server.")
    )


def _make_truncation_error(server: str) -> InputError:
    return InputError(f"The response of {server} was cut off before its end. Try again, or use a smaller box.")


def _extract_error_text(response_body: bytes) -> str:
    """Return the first message of an Overpass error page, or an empty string for any other content."""
    match = re.search(r"<strong[^>]*>Error</strong>:([^<]*)", response_body.decode(errors="replace"))
    return " ".join(html.unescape(match[1]).split())[:200] if match else ""


def _parse_roads(response_body: dict[str, Any], server: str) -> gpd.GeoDataFrame:
    if remark := response_body.get("remark"):  # On a timeout, Overpass returns partial data with a remark.
        raise InputError(f"{server} returned an incomplete response: {str(remark)[:150]}. Try a smaller box.")
    nodes = {node["id"]: (node["lon"], node["lat"]) for node in response_body["elements"] if node["type"] == "node"}
    roads = []
    for way in (element for element in response_body["elements"] if element["type"] == "way"):
        points = [nodes[node] for node in way["nodes"] if node in nodes]
        tags = way.get("tags", {})
        if len(points) > 1 and "highway" in tags and tags.get("area") != "yes":
            roads.append({name: tags.get(name) for name in _KEPT_TAGS} | {"geometry": shapely.LineString(points)})
    if not roads:
        raise InputError(f"{server} has no roads in that box.")
    return gpd.GeoDataFrame(roads, crs=4326)
