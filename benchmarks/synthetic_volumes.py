"""Synthetic traffic volumes with varied dynamics, the training data of the volume forecaster's network.

Each region samples the magnitude of every effect, so regions range from stable to volatile.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

_DAYS_PER_WEEK = 7
_FIRST_DAY_OFF = 5


def simulate_volumes(day_count: int, slot_count: int, cell_count: int, rng: np.random.Generator) -> np.ndarray:
    """Simulate the volumes of one region, starting on a Monday.

    Args:
        day_count: Number of days.
        slot_count: Time steps per day.
        cell_count: Number of cells.
        rng: Random generator.

    Returns:
        Volumes of shape (day_count, slot_count, cell_count), with NaN for missing values.
    """
    fine_slot_count = max(slot_count, 24)
    region = _RegionSampler(day_count, fine_slot_count, cell_count, rng)
    volumes = region.sample_baseline()
    volumes = volumes + volumes.mean(axis=(0, 1)) * (region.sample_weekly_events() + region.sample_single_events())
    volumes = volumes * np.exp(region.sample_noise(volumes))
    if rng.random() < 0.8:  # the other regions have a stationary seasonal baseline
        volumes = volumes * np.exp(
            region.sample_drift() + region.sample_level_shifts() + region.sample_regional_effects()
        )
    volumes = volumes.reshape(day_count, slot_count, -1, cell_count).sum(axis=2)
    if rng.random() < 0.4:  # grid squares, each of which receives a share of the traffic of several towers
        volumes = np.sum([rng.random(cell_count) ** 3 * np.roll(volumes, shift, axis=2) for shift in range(3)], axis=0)
    if rng.random() < 0.3:
        mean_count = rng.lognormal(2.5, 1.5) * rng.lognormal(0, 1, cell_count)
        volumes = rng.poisson(volumes / volumes.mean(axis=(0, 1)) * mean_count).astype(float)
    else:
        volumes *= rng.lognormal(6, 1, cell_count)
    return _add_gaps(volumes, rng) if rng.random() < 0.25 else volumes


class _RegionSampler:
    """Samples the effects of one region, each as an array that broadcasts to [day, slot, cell]."""

    def __init__(self, day_count: int, slot_count: int, cell_count: int, rng: np.random.Generator) -> None:
        self.day_count = day_count
        self.slot_count = slot_count
        self.cell_count = cell_count
        self.rng = rng
        self.hour = (np.arange(slot_count)[:, None] + 0.5) * 24 / slot_count
        self.elapsed_hours = (np.arange(day_count * slot_count)[:, None] + 0.5) * 24 / slot_count
        self.weekday = np.arange(day_count) % _DAYS_PER_WEEK
        self.is_day_off = self.weekday >= _FIRST_DAY_OFF
        self.holidays = np.zeros(day_count, bool)  # not an input of the forecaster
        if rng.random() < 0.4:
            self.holidays[rng.integers(day_count)] = True

    def sample_baseline(self) -> np.ndarray:
        """Sample the seasonal baseline: per cell, a mixture of three district profiles times a cell-specific effect."""
        rng = self.rng
        mixture = rng.dirichlet(np.full(3, rng.uniform(0.4, 2)), self.cell_count).T
        workday, day_off = np.stack([self._sample_district() for _ in mixture], axis=-1) @ mixture
        day_type = (self.is_day_off | self.holidays).astype(int)
        cell_effect = self._sample_magnitudes(0.08) * self._sample_curves(1) + self._sample_magnitudes(
            0.02
        ) * self._sample_curves(1, hours=0.3)
        cell_effect = cell_effect + self._sample_magnitudes(0.04) * self._sample_curves(2)[day_type]
        weekday_effect = self._sample_magnitudes(0.02, spread=0.9) * self._sample_curves(_DAYS_PER_WEEK, hours=2.5)
        weekday_effect += self._sample_magnitudes(0.015) * rng.normal(size=(_DAYS_PER_WEEK, 1, self.cell_count))
        return np.stack([workday, day_off])[day_type] * np.exp(cell_effect + weekday_effect[self.weekday])

    def _sample_district(self) -> np.ndarray:
        """Sample a district's daily profiles for a working day and a day off."""
        rng = self.rng
        night = rng.lognormal(-1.3, 0.7)
        peak_hours = rng.uniform(8, 22, 3)
        widths = rng.uniform(1.5, 5, 3)
        heights = rng.uniform(0.2, 1, 3)
        heights_off = heights * rng.lognormal(rng.choice([0, -0.2, -1]), 0.25, 3)
        workday = self._compute_daily_peaks(peak_hours, widths) @ heights
        day_off = self._compute_daily_peaks(peak_hours + rng.uniform(-0.3, 1.5, 3), widths) @ heights_off
        return np.stack([night + workday, night * rng.lognormal(0, 0.08) + day_off])

    def sample_weekly_events(self) -> np.ndarray:
        """Sample recurring events such as markets and matches, in units of the cell's mean. Some weeks are skipped."""
        rng = self.rng
        total = np.zeros((self.day_count * self.slot_count, self.cell_count))
        for _ in range(rng.poisson(1.5)):
            is_night_out = rng.random() < 0.5
            weekdays = [4, 5] if is_night_out else rng.choice([0, 1, 2, 3, 4, 5, 5, 6, 6], rng.integers(1, 3))
            hour = rng.uniform(21, 26) if is_night_out else rng.uniform(9, 22)
            occurs = rng.random(self.day_count) < rng.choice([0.6, 1, 1, 1])
            event_days = np.flatnonzero(np.isin(self.weekday, weekdays) & occurs)
            strength = rng.lognormal(0, 0.5, _DAYS_PER_WEEK)[self.weekday[event_days]] * rng.lognormal(
                0, 0.2, len(event_days)
            )
            intensity = np.exp(-(((self.elapsed_hours - 24 * event_days - hour) / rng.uniform(1.5, 5)) ** 2)) @ strength
            is_affected = rng.random(self.cell_count) < rng.uniform(0.05, 0.8)
            total += np.outer(intensity, is_affected * self._sample_magnitudes(0.25))
        return total.reshape(self.day_count, self.slot_count, self.cell_count)

    def sample_single_events(self) -> np.ndarray:
        """Sample bursts of an hour or two, day-long crowds, and fairs of several days."""
        rng = self.rng
        total = np.zeros((self.day_count * self.slot_count, self.cell_count))
        hours = self.elapsed_hours[:, 0]
        for per_day, width_hours, height in ((0.15, 1.0, 0.4), (0.012, 4.0, 0.7)):
            for cell, start in self._sample_occurrences(per_day):
                width = width_hours * rng.lognormal(0, 0.5)
                window = slice(*np.searchsorted(hours, [start - 3 * width, start + 3 * width]))
                total[window, cell] += (
                    height * rng.lognormal(0, 0.9) * np.exp(-(((hours[window] - start) / width) ** 2))
                )
        for cell, start in self._sample_occurrences(0.004):
            is_open = (hours > start) & (hours < start + 24 * rng.lognormal(1.5, 0.9))
            opening_hours = self._compute_daily_peaks(rng.uniform(9, 23, 1), rng.uniform(2, 6, 1))[:, 0]
            total[:, cell] += is_open * np.tile(opening_hours, self.day_count) * rng.lognormal(-0.2, 0.7)
        return total.reshape(self.day_count, self.slot_count, self.cell_count)

    def sample_drift(self) -> np.ndarray:
        """Sample slow changes of each cell's log level, daily shape and trend."""
        rng = self.rng
        memory_days = rng.lognormal(1.8, 0.7)
        level = self._sample_magnitudes(0.05) * _filter_ar1(
            rng.standard_t(4, (self.day_count, 1, self.cell_count)), memory_days
        )
        shape = self._sample_magnitudes(0.03) * _filter_ar1(self._sample_curves(self.day_count, hours=2.5), memory_days)
        trend = self._sample_magnitudes(0.004, spread=1.1) * _filter_ar1(rng.normal(size=level.shape), 8).cumsum(axis=0)
        return level + shape + trend.clip(-3, 3)

    def sample_level_shifts(self) -> np.ndarray:
        """Sample permanent and temporary level shifts, such as antenna changes, and outages."""
        rng = self.rng
        total = np.zeros((self.day_count * self.slot_count, self.cell_count))
        hours = self.elapsed_hours[:, 0]
        for cell, start in self._sample_occurrences(0.02):
            size = rng.laplace(0, 0.3)
            new_shape = self._sample_curves(1, hours=2)[0, :, 0] * (0.03 + 0.25 * abs(size))
            duration_hours = rng.choice([np.inf, np.inf, 24 * rng.lognormal(1, 1)])
            is_active = (hours > start) & (hours < start + duration_hours)
            total[:, cell] += is_active * (size + np.tile(new_shape, self.day_count))
        for cell, start in self._sample_occurrences(0.004):
            total[(hours > start) & (hours < start + rng.lognormal(1.8, 1)), cell] -= rng.uniform(0.5, 4)
        return total.reshape(self.day_count, self.slot_count, self.cell_count)

    def sample_regional_effects(self) -> np.ndarray:
        """Sample weather, weekday and holiday effects, which all cells share with different loadings."""
        rng = self.rng
        change = rng.lognormal(-3.5, 0.6) * _filter_ar1(rng.normal(size=(self.day_count, 1, 1)), rng.lognormal(1, 0.8))
        change = change + rng.lognormal(-3.8, 0.6) * self._sample_curves(self.day_count, hours=3)[..., :1]
        change += rng.lognormal(-3.7, 0.7) * self._sample_curves(_DAYS_PER_WEEK, hours=3)[self.weekday, :, :1]
        for holiday in np.flatnonzero(self.holidays):
            change[max(holiday - rng.integers(3), 0) : holiday + rng.integers(1, 4)] += rng.normal(-0.08, 0.12)
        return change * rng.lognormal(0, 0.4, self.cell_count)

    def sample_noise(self, volumes: np.ndarray) -> np.ndarray:
        """Sample heavy-tailed noise that is partly autocorrelated over hours and often larger at low volumes."""
        rng = self.rng
        shape = (self.day_count * self.slot_count, self.cell_count)
        steps_per_hour = self.slot_count / 24
        autocorrelated = _filter_ar1(rng.standard_t(5, shape), rng.lognormal(0.9, 0.6) * steps_per_hour)
        white = rng.standard_t(5, shape) * steps_per_hour**0.3 * rng.lognormal(-0.3, 0.5)
        scale = (volumes / volumes.mean(axis=(0, 1))) ** rng.uniform(-0.5, 0.1) * np.exp(0.2 * self._sample_curves(1))
        return (
            (autocorrelated + white).reshape(volumes.shape)
            * scale
            * self._sample_magnitudes(0.055, spread=0.45)
            * rng.lognormal(0, 0.35)
        )

    def _sample_magnitudes(self, typical: float, spread: float = 0.6) -> np.ndarray:
        """Sample an effect's magnitude per cell, as a regional factor times a per-cell factor."""
        return typical * self.rng.lognormal(0, spread) * self.rng.lognormal(0, spread * 0.8, self.cell_count)

    def _sample_occurrences(self, per_day: float) -> list[tuple[int, float]]:
        """Sample the cell and start hour of each event of one type."""
        expected = np.minimum(self._sample_magnitudes(per_day, spread=0.9), 2) * self.day_count
        event_cells = np.repeat(np.arange(self.cell_count), self.rng.poisson(expected))
        return list(zip(event_cells, self.rng.uniform(0, 24 * self.day_count, len(event_cells)), strict=True))

    def _sample_curves(self, count: int, hours: float = 1.5) -> np.ndarray:
        """Sample curves [count, slot, cell] that are smooth over `hours`, with a standard deviation of 1."""
        white = self.rng.normal(size=(count, self.slot_count, self.cell_count))
        curves = gaussian_filter1d(white, hours * self.slot_count / 24, axis=1, mode="wrap")
        return curves / curves.std()

    def _compute_daily_peaks(self, hours: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Return Gaussian peaks [slot, peak] that wrap around midnight."""
        return np.exp(-((((self.hour - hours + 12) % 24 - 12) / widths) ** 2))


def _filter_ar1(shocks: np.ndarray, memory_steps: float) -> np.ndarray:
    """Return an AR(1) process along the first axis, with the same variance as `shocks`."""
    coefficient = np.exp(-1 / memory_steps)
    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], shocks, axis=0, zi=coefficient * shocks[-1:])[0]


def _add_gaps(volumes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `volumes` with isolated missing values, longer gaps, and cells that start late."""
    series = volumes.reshape(-1, volumes.shape[-1]).copy()
    step_count, cell_count = series.shape
    series[rng.random(series.shape) < rng.uniform(0, 0.3) ** 2] = np.nan
    for cell in rng.integers(cell_count, size=cell_count):
        start = rng.integers(step_count)
        series[start : start + int(volumes.shape[1] * rng.lognormal(-1, 1)), cell] = np.nan
    for cell in rng.integers(cell_count, size=cell_count // 3):
        series[: rng.integers(step_count), cell] = np.nan
    return series.reshape(volumes.shape)
