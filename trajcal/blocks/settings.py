"""Settings for building blocks and downloading roads."""

from typing import Self

from pydantic import model_validator

from trajcal.base.settings import Datum, NameList, OptionalFile, Settings, option

MAX_BLOCKS = 20_000


class BlockSettings(Settings):
    roads: OptionalFile = option(None, "Road lines: .osm.pbf, .osm, GeoPackage, shapefile, GeoJSON or GeoParquet.")
    count: int = option(300, "Target number of street blocks.", ge=1, le=MAX_BLOCKS)
    road_class: NameList = option(
        (), "Road classes that may bound a block. By default all may, and blocks merge across minor roads first."
    )
    boundary: OptionalFile = option(None, "Outline of the area. By default, a hull around the roads.")
    water: OptionalFile = option(None, "Rivers and lakes, whose banks bound blocks as major roads do.")
    zones: OptionalFile = option(None, "Use these polygons as blocks.")
    zone_id: str | None = option(None, "Column with the id of each zone.")
    voronoi: bool = option(False, "Use each tower site's Voronoi polygon as a block.")
    layer: str | None = option(None, "Layer of the roads or zones, if several layers of their file match.")
    boundary_layer: str | None = option(None, "Layer of the boundary file.")
    water_layer: str | None = option(None, "Layer of the water file.")
    road_datum: Datum = option("wgs84", "Coordinate system of the roads or zones.")
    boundary_datum: Datum = option("wgs84", "Coordinate system of the boundary.")
    water_datum: Datum = option("wgs84", "Coordinate system of the water.")

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if sum(map(bool, (self.roads, self.zones, self.voronoi))) > 1:
            raise ValueError("Choose only one of --roads, --zones and --voronoi")
        if self.zones and (self.boundary or self.water or self.road_class):
            raise ValueError("--zones cannot be combined with --boundary, --water or --road-class")
        return self


class FetchSettings(Settings):
    west: float = option(..., "Western edge, in degrees of longitude.", ge=-180, le=180)
    south: float = option(..., "Southern edge, in degrees of latitude.", ge=-90, le=90)
    east: float = option(..., "Eastern edge, in degrees of longitude.", ge=-180, le=180)
    north: float = option(..., "Northern edge, in degrees of latitude.", ge=-90, le=90)
    server: str = option("https://overpass-api.de/api", "URL of the Overpass server.", pattern=r"^https?://")
