"""The `trajcal` command. Its subcommands and flags are derived from the command declarations."""

import atexit
import gc
import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import typer

from trajcal.base.errors import TrajcalError
from trajcal.catalog import COMMANDS
from trajcal.cli.output import print_result, show_progress
from trajcal.cli.parameters import build_parameters
from trajcal.cli.serve import serve_dashboard
from trajcal.pipeline.cluster import on_cluster
from trajcal.pipeline.command import Command
from trajcal.workflows.precompilation import start_precompilation

_GROUP_HELP = {
    "traffic": "Aggregated counts and their forecasts.",
    "review": "Blind review rounds.",
    "runs": "Trained runs.",
}
_GC_THRESHOLD = 100_000
_TYPER_OPTIONS: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}


def _make_callback(command: Command) -> Callable[..., None]:
    def run_command(as_json: bool, scheduler: str | None = None, **values: Any) -> None:
        is_first_rank = os.environ.get("RANK", "0") == "0"  # under torchrun, only one process prints
        with ExitStack() as stack:
            if is_first_rank:
                stack.enter_context(show_progress())
            if command.name == "run" and start_precompilation(reserved_core_count=1):
                print("trajcal: compiling, once. Later runs skip this.", file=sys.stderr)
            if scheduler:
                stack.enter_context(on_cluster(scheduler))
            result = command.run(**{name: value for name, value in values.items() if value not in (None, [])})
        if is_first_rank:
            print_result(command, result, as_json)
        if isinstance(result, dict) and result.get("sound") is False:
            raise typer.Exit(1)

    parameters = build_parameters(command)
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def build_app(first_word: str | None = None) -> typer.Typer:
    """Build the Typer application.

    Args:
        first_word: If commands start with this word, only they are added, which shortens start-up.
    """
    app = typer.Typer(
        help="Clean, score and predict from mobile-network location records.",
        add_completion=False,
        pretty_exceptions_enable=False,  # a traceback with local variables could show operator ids
        **_TYPER_OPTIONS,
    )
    app.command("app")(serve_dashboard)
    groups = {name: typer.Typer(help=text, **_TYPER_OPTIONS) for name, text in _GROUP_HELP.items()}
    matching_commands = [command for command in COMMANDS.values() if command.name.split()[0] == first_word]
    for command in matching_commands or COMMANDS.values():
        group, _, name = command.name.rpartition(" ")
        (groups[group] if group else app).command(name, help=command.help)(_make_callback(command))
    for name, group_app in groups.items():
        app.add_typer(group_app, name=name)
    return app


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"trajcal: {message}", file=sys.stderr)


def _skip_final_collection() -> None:
    # `torch.optim` imports Triton, whose bindings report every object that is not collected at exit as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command line. An expected error is printed as one line, with exit status 1."""
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            encoding="utf-8"
        )  # Windows gives a pipe the local code page, which cannot encode many names
    # Importing pandas, Numba and torch creates millions of long-lived objects. Garbage collection, during import
    # and again at exit, would take a third of a small command's time.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    # If another process takes a core, torch's threads would spin at each barrier, and train 20 times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        build_app(sys.argv[1] if sys.argv[1:] else None)()
    except (TrajcalError, OSError) as error:
        print(f"trajcal: {error}", file=sys.stderr)
        sys.exit(1)
