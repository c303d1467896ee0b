"""Conversion of a command's arguments and options to Typer parameters."""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from trajcal.base.settings import to_flag
from trajcal.pipeline.command import Argument, Command

_ARGUMENT_TYPES = {"study": Path, "file": Path, "files": list[str], "out": Path, "text": str, "texts": list[str]}
_METAVARS: dict[Any, str] = {Path: "FILE", int: "N", float: "X"}


def build_parameters(command: Command) -> list[inspect.Parameter]:
    """Return the parameters of a command's Typer callback, including `--json` and, if sharded, `--scheduler`.

    An option that is declared with `exclude=True` exists only in Python.

    Args:
        command: The command's declaration.
    """
    parameters = [_make_argument(argument) for argument in command.arguments if argument.kind != "python"]
    parameters += [
        _make_option(name, field) for name, field in command.settings.model_fields.items() if not field.exclude
    ]
    if command.sharded:
        scheduler = typer.Option(help="Run the shards on this Dask scheduler.", metavar="ADDRESS")
        parameters.append(_make_parameter("scheduler", str | None, scheduler, None))
    parameters.append(_make_parameter("as_json", bool, typer.Option("--json", help="Print the result as JSON."), False))
    return parameters


def _make_parameter(
    name: str, annotation: Any, typer_info: Any, default: Any = inspect.Parameter.empty
) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[annotation, typer_info], default=default
    )


def _make_argument(argument: Argument) -> inspect.Parameter:
    annotation: Any = _ARGUMENT_TYPES[argument.kind]
    typer_info = typer.Argument(help=argument.help)
    if argument.optional:
        return _make_parameter(argument.name, annotation | None, typer_info, None)
    return _make_parameter(argument.name, annotation, typer_info)


def _make_option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Declare an option as optional text, so that only the settings model converts, validates and defaults it."""
    if field.annotation is bool:
        switch = f"{to_flag(name)}/{to_flag('no_' + name)}" if field.default else to_flag(name)
        return _make_parameter(
            name, bool | None, typer.Option(switch, help=field.description, show_default=False), None
        )
    can_repeat = get_origin(field.annotation) in (dict, tuple)
    typer_info = typer.Option(
        to_flag(name), help=_format_help(field), metavar=_format_metavar(field.annotation), show_default=False
    )
    return _make_parameter(name, list[str] | None if can_repeat else str | None, typer_info, None)


def _format_help(field: FieldInfo) -> str:
    if field.is_required() or not field.default:
        return str(field.description)
    default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    return f"{field.description} [default: {default}]"


def _format_metavar(annotation: Any) -> str:
    type_arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return "|".join(map(str, type_arguments))
    if type_arguments and get_origin(type_arguments[0]) is Literal:
        return _format_metavar(type_arguments[0])
    return _METAVARS.get(type_arguments[0] if type_arguments else annotation, "TEXT")
