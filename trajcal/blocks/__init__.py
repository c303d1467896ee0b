"""Spatial units: street blocks from roads, user-supplied zones, and Voronoi polygons."""
