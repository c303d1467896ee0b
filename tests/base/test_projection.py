import numpy as np
import pyproj
import pytest
import shapely

from trajcal.base.projection import Projection

pytestmark = pytest.mark.quick
GEOD = pyproj.Geod(ellps="WGS84")


def compute_projected_length(projection, lon, lat):
    x, y = projection.to_meters(np.array(lon), np.array(lat))
    return np.hypot(x[1] - x[0], y[1] - y[0])


@pytest.mark.parametrize(("lon", "lat"), [([120.1, 120.2], [30.2, 30.2]), ([116.3, 116.4], [39.9, 39.9])])
def test_projected_lengths_match_geodesic_lengths_in_two_distant_cities(lon, lat):
    projection = Projection.from_points(np.array([120.1, 120.2, 120.3, 116.4]), np.array([30.2, 30.2, 30.3, 39.9]))
    assert compute_projected_length(projection, lon, lat) == pytest.approx(GEOD.line_length(lon, lat), rel=0.01)


def test_projection_handles_the_antimeridian():
    lon, lat = np.array([179.95, -179.95]), np.array([-16.8, -16.8])
    for projection in (Projection.from_points(lon, lat), Projection.from_geometries(shapely.points(lon, lat))):
        assert compute_projected_length(projection, lon, lat) == pytest.approx(GEOD.line_length(lon, lat), rel=1e-4)
        np.testing.assert_allclose(projection.to_degrees(*projection.to_meters(lon, lat)), [lon, lat], atol=1e-8)


def test_missing_and_invalid_coordinates_project_to_nan():
    x, y = Projection.from_origin(120, 30).to_meters(np.array([np.nan, 30.0, 120.0]), np.array([np.nan, 120.0, 30.0]))
    assert np.isnan(x[:2]).all() and np.isnan(y[:2]).all()
    assert (x[2], y[2]) == pytest.approx((0, 0), abs=1e-6)
