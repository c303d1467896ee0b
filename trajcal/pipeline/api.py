"""The decorator that exposes a command's implementation as a function of the Python API.

An implementation takes a `Study` and a settings model. Its API function also takes a path, and the fields of that model
as keywords. A parameter specification carries the model's constructor signature to type checkers and editors, so
each option is declared only in the model.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import wraps
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, cast, overload

from trajcal.base.errors import TrajcalError
from trajcal.base.settings import Settings, replace_flags
from trajcal.pipeline.command import COMMANDS_BY_FUNCTION

if TYPE_CHECKING:
    from trajcal.study import Study

type StudyLike = Study | str | Path


class ApiFunction[**Parameters, Result](Protocol):
    """An API function. `__wrapped__` is its implementation, for code that already has an open study and settings."""

    __wrapped__: Callable[..., Result]

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...


class ApiFunctionWithOptionalArgument[Value, **Options, Result](Protocol):
    """An API function whose second argument may be omitted."""

    __wrapped__: Callable[..., Result]

    @overload
    def __call__(self, study: StudyLike, *args: Options.args, **kwargs: Options.kwargs) -> Result: ...
    @overload
    def __call__(self, study: StudyLike, value: Value, /, *args: Options.args, **kwargs: Options.kwargs) -> Result: ...


class _Decorator[**Options, Model](Protocol):
    """One overload for each arrangement of the positional arguments around the settings."""

    @overload
    def __call__[Value, Result](
        self, function: Callable[[Study, Model, Value], Result]
    ) -> ApiFunctionWithOptionalArgument[Value, Options, Result]: ...
    @overload
    def __call__[Result](
        self, function: Callable[[Study, Model], Result]
    ) -> ApiFunction[Concatenate[StudyLike, Options], Result]: ...
    @overload
    def __call__[Value, Result](
        self, function: Callable[[Study, Value, Model], Result]
    ) -> ApiFunction[Concatenate[StudyLike, Value, Options], Result]: ...
    @overload
    def __call__[First, Second, Result](
        self, function: Callable[[Study, First, Second, Model], Result]
    ) -> ApiFunction[Concatenate[StudyLike, First, Second, Options], Result]: ...
    @overload
    def __call__[Result](
        self, function: Callable[[str | Path, Model], Result]
    ) -> ApiFunction[Concatenate[str | Path, Options], Result]: ...


def expose_with_options[**Options, Model: Settings](model: Callable[Options, Model]) -> _Decorator[Options, Model]:
    """Return a decorator that exposes the implementation of a command with options.

    Args:
        model: The settings model of the command.
    """
    return cast(Any, lambda function: _wrap_implementation(function, cast(type[Settings], model)))


def expose_command[**Arguments, Result](
    function: Callable[Concatenate[Study, Arguments], Result],
) -> ApiFunction[Concatenate[StudyLike, Arguments], Result]:
    """Expose the implementation of a command without options.

    Args:
        function: The implementation, whose first parameter is the study.
    """
    return _wrap_implementation(function, Settings)


def _wrap_implementation(function: Callable[..., Any], model: type[Settings]) -> Any:
    fields = model.model_fields
    signature = inspect.signature(function, annotation_format=Format.STRING)
    arguments = [parameter for name, parameter in signature.parameters.items() if name != "settings"]
    binder = inspect.Signature([*arguments, Parameter("options", Parameter.VAR_KEYWORD)])

    def format_keyword(name: str) -> str:
        is_switch = name in fields and fields[name].annotation is bool
        return f"`{name}=True`" if is_switch else f"`{name}`"

    @wraps(function)
    def run_command(*args: Any, **kwargs: Any) -> Any:
        values = binder.bind(*args, **kwargs).arguments
        options = values.pop("options", {})
        try:
            return COMMANDS_BY_FUNCTION[function.__name__].run(**values, **options)
        except TrajcalError as error:
            error.args = (replace_flags(str(error), format_keyword),)
            raise

    if fields:  # `help()` and notebooks inspect the object at run time, and do not see the parameter specification
        keywords = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
            for name, field in fields.items()
        ]
        vars(run_command)["__signature__"] = signature.replace(parameters=[*arguments, *keywords])
        descriptions = "".join(f"\n    {name}: {field.description}" for name, field in fields.items())
        run_command.__doc__ = replace_flags(
            f"{inspect.getdoc(function)}\n\nKeyword Args:{descriptions}", format_keyword
        )
    return run_command
