"""Progress reporting from long computations to a callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

ProgressCallback = Callable[[str, float, dict[str, float]], None]
_active_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


def report_progress(stage: str, fraction: float = 0.0, **metrics: float) -> None:
    """Send a progress report to the active callback, if there is one.

    Args:
        stage: Name of the current stage, as shown to the analyst.
        fraction: Completed fraction of the stage, from 0 to 1.
        **metrics: Live values, such as a loss.
    """
    if callback := _active_callback.get():
        callback(stage, fraction, metrics)


@contextmanager
def use_callback(callback: ProgressCallback) -> Iterator[None]:
    """Send the progress reports of the enclosed block to a callback.

    Args:
        callback: Called with the stage, the completed fraction and the metrics of each report.
    """
    token = _active_callback.set(callback)
    try:
        yield
    finally:
        _active_callback.reset(token)


def format_progress(stage: str, fraction: float, elapsed_s: float) -> str:
    """Format a stage with its percentage and remaining time. Training can stop early, so its time is an upper bound.

    Args:
        stage: Name of the stage.
        fraction: Completed fraction of the stage, from 0 to 1.
        elapsed_s: Seconds since the stage began.
    """
    if not 0.02 < fraction < 1:
        return stage
    remaining_s = elapsed_s * (1 - fraction) / fraction
    qualifier = "up to" if stage == "Training" else "about"
    return f"{stage}: {fraction:.0%}, {qualifier} {_format_duration(remaining_s)} left"


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3_600:.1f} h"
