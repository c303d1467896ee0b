"""Reading of the layers and features of vector map files, in WGS 84."""

import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from trajcal.base.errors import InputError
from trajcal.ingest.containers import MAP_SUFFIXES, PARQUET_SUFFIXES, list_zipped_shapefiles, reject_sidecar_file
from trajcal.ingest.datum import to_wgs84

MAX_FEATURES = 1_000_000
_OSM_SUFFIXES = {".osm", ".pbf"}
_SUPPORTED_SUFFIXES = sorted(MAP_SUFFIXES | PARQUET_SUFFIXES | {".zip"})
_LAYER_SAMPLE_SIZE = 500


@dataclass(frozen=True)
class LayerSpec:
    """Criteria for selecting a layer of a map file."""

    noun: str
    geometries: tuple[str, ...]  # GDAL geometry types; each also matches its Multi- form
    layer_names: str  # regular expression
    flag: str  # the option that names a layer
    osm_layers: dict[str, str]  # the layers of an OpenStreetMap file to read, each with an SQL condition
    # tests whether a sample of features has the expected attributes
    fits: Callable[[gpd.GeoDataFrame], bool] | None = None


def read_map(
    path: Path, spec: LayerSpec, datum: str = "wgs84", layer: str | None = None, crs: str | None = None
) -> gpd.GeoDataFrame:
    """Read a map file's features in WGS 84, with lower-case attribute names.

    Args:
        path: Vector map file, GeoParquet, OpenStreetMap extract or zipped shapefile.
        spec: Criteria for selecting the layer.
        datum: Datum of the coordinates: `wgs84`, `gcj02` or `bd09`.
        layer: Name of the layer; selected by `spec` if None.
        crs: Coordinate reference system of a file that declares none.
    """
    _validate_map_file(path)
    with _translate_gdal_errors(path):
        if path.suffix.lower() in PARQUET_SUFFIXES:
            features = gpd.read_parquet(path)
        elif path.suffix.lower() in _OSM_SUFFIXES:
            features = _read_osm(path, {layer: ""} if layer else spec.osm_layers)
        else:
            features = _read_layer(path, _choose_layer(path, spec, layer))
    if len(features) > MAX_FEATURES:
        raise InputError(f"{path.name} has more than {MAX_FEATURES:,} features. Clip it to the study's region.")
    if not isinstance(features, gpd.GeoDataFrame) or (features.geometry.isna() | features.geometry.is_empty).all():
        raise InputError(f"{path.name} holds no {spec.noun}.")
    return normalize_features(features, path.name, datum, crs)


def normalize_features(
    features: gpd.GeoDataFrame, name: str, datum: str = "wgs84", crs: str | None = None
) -> gpd.GeoDataFrame:
    """Convert features to WGS 84 with lower-case attribute names, and drop those without a geometry.

    Args:
        features: Features in any coordinate reference system.
        name: File name for error messages.
        datum: Datum of the coordinates: `wgs84`, `gcj02` or `bd09`.
        crs: Coordinate reference system of features that declare none; WGS 84 by default.

    Returns:
        The features. `attrs["features_in_file"]` is their count before any were dropped.
    """
    features = features if features.crs else features.set_crs(crs or 4326)
    features = features.to_crs(4326)
    _validate_bounds(features, name)
    shapes = shapely.transform(features.geometry.to_numpy(), lambda x, y: to_wgs84(x, y, datum), interleaved=False)
    attributes = _normalize_column_names(pd.DataFrame(features.drop(columns=features.geometry.name)))
    features = gpd.GeoDataFrame(attributes.reset_index(drop=True), geometry=shapes, crs=4326)
    features.attrs["features_in_file"] = len(features)
    return features[~(features.geometry.isna() | features.geometry.is_empty)]


def _get_gdal_path(path: Path) -> str:
    """Return the GDAL path of a file, or of the directory of shapefiles inside a zip archive."""
    if path.suffix.lower() == ".zip" and (shapefiles := list_zipped_shapefiles(path)):
        return f"/vsizip/{path.absolute()}/{shapefiles[0].rpartition('/')[0]}".rstrip("/")
    return str(path.absolute())


def _read_layer(path: Path, layer: str, *, max_features: int | None = None, **options: Any) -> gpd.GeoDataFrame:
    """Read a layer. An invalid shape, such as a lake that an extract clips to two points, gets no geometry."""
    return gpd.read_file(
        _get_gdal_path(path), layer=layer, max_features=max_features or MAX_FEATURES + 1, on_invalid="ignore", **options
    )


def _normalize_column_names(features: pd.DataFrame) -> pd.DataFrame:
    features = features.rename(columns=lambda name: str(name).lower())
    return features.loc[:, ~features.columns.duplicated()]


def _validate_map_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    reject_sidecar_file(path)
    with path.open("rb") as file:
        head = file.read(4_096)
    # GDAL would follow the references in such a file to other files or to a server.
    is_indirect = b"<OGRVRTDataSource" in head or b"gdal_streamed_alg" in head
    if path.suffix.lower() not in _SUPPORTED_SUFFIXES or is_indirect:
        raise InputError(f"{path.name} is not a map file of a supported type: {', '.join(_SUPPORTED_SUFFIXES)}.")
    if path.suffix.lower() == ".shp" and not any(path.with_suffix(suffix).exists() for suffix in (".shx", ".SHX")):
        raise InputError(f"{path.name} lacks its sidecar files (.shx, .dbf, .prj). Add them, or zip them all together.")


@contextmanager
def _translate_gdal_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # GDAL warns of every OSM way that an extract truncates
            yield
    except (DataSourceError, DataLayerError, pa.ArrowException, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].replace(str(path.absolute()), path.name)
        raise InputError(f"{path.name} cannot be read as a map: {cause[:150]}") from error


def _choose_layer(path: Path, spec: LayerSpec, requested: str | None) -> str:
    """Return the requested layer, else the only one that matches `spec` by geometry type, content and name."""
    layers = {name: str(geometry) for name, geometry in pyogrio.list_layers(_get_gdal_path(path)) if geometry}
    if not layers:
        raise InputError(f"{path.name} holds no {spec.noun}.")
    if requested:
        if requested not in layers:
            raise InputError(f"{path.name} has no layer {requested!r}. Its layers are {', '.join(layers)}.")
        return requested
    geometry_pattern = "|".join([*spec.geometries, "Unknown"])
    candidates = [name for name, geometry in layers.items() if re.search(geometry_pattern, geometry)] or list(layers)
    if len(candidates) > 1 and spec.fits:
        samples = {name: _read_layer(path, name, max_features=_LAYER_SAMPLE_SIZE) for name in candidates}
        candidates = [
            name for name, sample in samples.items() if spec.fits(_normalize_column_names(sample))
        ] or candidates
    if len(candidates) > 1:
        candidates = [name for name in candidates if re.search(spec.layer_names, name, re.IGNORECASE)] or candidates
    if len(candidates) > 1:
        raise InputError(
            f"Several layers of {path.name} could hold the {spec.noun}: {', '.join(candidates)}. Name one with "
            f"{spec.flag}."
        )
    return candidates[0]


def _read_osm(path: Path, layers: dict[str, str]) -> gpd.GeoDataFrame:
    with _sort_osm_file(path) as sorted_path:
        # GDAL's custom node index does not support the negative ids that editors assign to new nodes.
        options: dict[str, Any] = {"USE_CUSTOM_INDEXING": "NO"} if sorted_path != path else {}
        frames = [_read_layer(sorted_path, name, where=where or None, **options) for name, where in layers.items()]
    return pd.concat(frames, ignore_index=True)


@contextmanager
def _sort_osm_file(path: Path) -> Iterator[Path]:
    """Yield a file with nodes before ways, sorted by id, as GDAL requires. Overpass and editors write any order."""
    if path.suffix.lower() == ".pbf":
        yield path
        return
    import osmium

    with tempfile.TemporaryDirectory() as directory:
        sorted_path = Path(directory) / "sorted.osm.pbf"
        objects = osmium.MergeInputReader()
        objects.add_buffer(path.read_bytes(), "osm")
        with osmium.SimpleWriter(sorted_path) as writer:
            objects.apply(writer, simplify=True)
        yield sorted_path


def _validate_bounds(features: gpd.GeoDataFrame, file_name: str) -> None:
    west, south, east, north = np.abs(features.total_bounds)
    if not (max(west, east) <= 180 and max(south, north) <= 90):
        cause = "has latitude and longitude swapped" if max(south, north) <= 180 else "does not declare its CRS"
        raise InputError(f"The coordinates in {file_name} are not longitudes and latitudes: it {cause}.")
