"""The name of the baseline that a volume forecast was compared with. Step declarations import it, so it is light."""

from collections.abc import Mapping
from typing import Any


def get_last_week_share(summary: Mapping[str, Any]) -> float:
    """Return the share of the scored counts that have a count from a week earlier.

    Args:
        summary: Summary of a volume forecast.
    """
    return summary.get("last_week_share", 1.0)


def format_last_week_name(summary: Mapping[str, Any]) -> str:
    """Name the last-week baseline, which is the seasonal baseline wherever the count of a week earlier is missing.

    Args:
        summary: Summary of a volume forecast.
    """
    share = get_last_week_share(summary)
    if share == 0:
        return "the seasonal baseline"
    return "the same time last week" + (
        f" (the seasonal baseline for {1 - share:.0%} of counts)" if share < 0.995 else ""
    )
