"""The command line's output: results on standard output, and progress on standard error."""

import json
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, zip_longest
from typing import Any

from trajcal.base import progress
from trajcal.pipeline.command import Command, OutputLine

MAX_LINE_LENGTH = 120
_COLUMN_SEPARATOR = "  "
_MIN_LAST_COLUMN_WIDTH = 24
_PROGRESS_BAR_FORMAT = "{desc}: {percentage:3.0f}% |{bar}| {remaining} left{postfix}"
_PROGRESS_LOG_INTERVAL_S = 15.0


def print_result(command: Command, result: Any, as_json: bool) -> None:
    """Print a command's result.

    Args:
        command: The command that returned the result.
        result: An artifact, an object with a `summary`, or a dictionary.
        as_json: Whether to print every field as JSON, with NaN as null, instead of the command's short table.
    """
    if as_json or not command.format_result:
        summary = getattr(result, "summary", result)
        if hasattr(result, "id"):
            summary = {"id": result.id, **summary}
        text = json.dumps(summary, default=lambda value: value.tolist())
        print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2, ensure_ascii=False))
    else:
        for line in format_lines(command.format_result(result)):
            print(line)


def format_lines(lines: Iterable[OutputLine]) -> Iterator[str]:
    """Lay out sentences and table rows as text lines of at most `MAX_LINE_LENGTH` characters.

    Args:
        lines: Strings, which are wrapped, and tuples, of which each consecutive run forms one table.
    """
    for is_table, group in groupby(lines, key=lambda line: isinstance(line, tuple)):
        if is_table:
            yield from _format_table([[_format_value(value) for value in row] for row in group])
        else:
            for sentence in group:
                yield from _wrap_text(_format_value(sentence), MAX_LINE_LENGTH)


def _format_table(rows: list[list[str]]) -> Iterator[str]:
    """Align rows in columns. The last column is wrapped, and other columns are wrapped if they leave it no space."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    available_width = MAX_LINE_LENGTH - len(_COLUMN_SEPARATOR) * (len(widths) - 1)
    while sum(widths) > available_width:
        widths[-1 if widths[-1] > _MIN_LAST_COLUMN_WIDTH else widths.index(max(widths))] -= 1
    for row in rows:
        wrapped_fields = [_wrap_text(text, max(width, 1)) for text, width in zip(row, widths, strict=False)]
        for fields in zip_longest(*wrapped_fields, fillvalue=""):
            yield _COLUMN_SEPARATOR.join(map(str.ljust, fields, widths, strict=False)).rstrip()


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False) or [""]


def _format_value(value: object) -> str:
    """Format a field. Non-printable characters are replaced, so that text from files cannot control the terminal."""
    if value is None:
        return "-"
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return "".join(character if character.isprintable() else "?" for character in text)


class _ProgressBar:
    """Draws a tqdm bar on a terminal for each stage that takes over a second."""

    def __init__(self) -> None:
        self.stage = ""
        self.bar: Any = None

    def record_progress(self, stage: str, fraction: float, metrics: dict[str, float]) -> None:
        if stage != self.stage:
            from tqdm import tqdm

            self.close()
            self.stage = stage
            self.bar = tqdm(desc=stage, total=1.0, miniters=0, leave=False, delay=1.0, bar_format=_PROGRESS_BAR_FORMAT)
        if "loss" in metrics:
            self.bar.set_postfix_str(f"loss {metrics['loss']:.3f}", refresh=False)
        self.bar.update(min(fraction, 1.0) - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class _ProgressLog:
    """Writes one plain line per interval, without control characters, when standard error is not a terminal."""

    def __init__(self) -> None:
        self.stage = ""
        self.stage_start_time = self.last_line_time = time.monotonic()

    def record_progress(self, stage: str, fraction: float, metrics: dict[str, float]) -> None:
        now = time.monotonic()
        if stage != self.stage:
            self.stage, self.stage_start_time = stage, now
        if now - self.last_line_time >= _PROGRESS_LOG_INTERVAL_S:
            self.last_line_time = now
            loss = f", loss {metrics['loss']:.3f}" if "loss" in metrics else ""
            print(progress.format_progress(stage, fraction, now - self.stage_start_time) + loss, file=sys.stderr)

    def close(self) -> None:
        sys.stderr.flush()


@contextmanager
def show_progress() -> Iterator[None]:
    """Write the progress reports of the enclosed code to standard error."""
    display = _ProgressBar() if sys.stderr.isatty() else _ProgressLog()
    try:
        with progress.use_callback(display.record_progress):
            yield
    finally:
        display.close()
