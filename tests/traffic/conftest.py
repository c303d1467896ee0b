import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import trajcal


@pytest.fixture(scope="session")
def make_count_study():
    """Factory for a study of counts [step, cell] for a row of square cells named A, B and so on."""

    def make_count_study(path, values, start="2024-03-04", step="1h", zone="UTC"):
        ids = [chr(ord("A") + cell) for cell in range(values.shape[1])]
        squares = [shapely.box(9 + cell / 100, 45, 9 + (cell + 1) / 100, 45.01) for cell in range(len(ids))]
        times = pd.date_range(start, periods=len(values), freq=step, tz=zone)
        table = pd.DataFrame({"time": times.repeat(len(ids)), "cell_id": ids * len(times), "calls": values.ravel()})
        cells = gpd.GeoDataFrame({"cell_id": ids}, geometry=squares, crs=4326)
        trajcal.import_counts(path, table.dropna(), cells=cells, timezone=zone)
        return path

    return make_count_study


@pytest.fixture(scope="session")
def make_office_counts():
    """Factory for hourly counts [step, cell] from a Monday, peaking near 1,100 on working days and 300 on days off."""

    def make_office_counts(days, cells=4, days_off=(), weekend=(5, 6), noise=0.05):
        day, hour = np.divmod(np.arange(24 * days), 24)
        is_day_off = np.isin(day % 7, weekend) | np.isin(day, days_off)
        baseline = 100 + np.where(is_day_off, 200, 1_000) * np.exp(-(((hour - 13) / 4) ** 2))
        return baseline[:, None] * np.random.default_rng(0).lognormal(0, noise, (len(day), cells))

    return make_office_counts
