"""Commands: functions that the command line, the Python API and background jobs all call in the same way."""

import shlex
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trajcal.base.errors import DiskFullError
from trajcal.base.lazy_imports import LazyImport, resolve_import
from trajcal.base.settings import Settings, to_flag
from trajcal.pipeline.cluster import check_worker_access

if TYPE_CHECKING:
    from trajcal.study import Study

type OutputLine = str | tuple[object, ...]  # a sentence, or a table row; consecutive rows are printed in columns

COMMANDS: dict[str, Command] = {}  # by command-line name
COMMANDS_BY_FUNCTION: dict[str, Command] = {}  # by Python name, including those without a command-line name
# By manifest key: called with the study before each command, and after each import, if its manifest has that key.
MAINTENANCE_HOOKS: dict[str, Callable[[Study], object]] = {}
# By step kind: called with the draft after a command has succeeded, before the draft is committed.
PRE_COMMIT_HOOKS: dict[str, Callable[[Study], object]] = {}


@dataclass(frozen=True)
class Argument:
    """A positional argument of a command. The kind `python` is an optional object that only Python callers pass."""

    name: str
    kind: Literal["study", "file", "files", "out", "text", "texts", "python"]
    help: str
    optional: bool = False


STUDY = Argument("study", "study", "The study directory.")
FILES = Argument("files", "files", "Files or glob patterns.")
OUT = Argument("out", "out", "The output file. Its extension selects the format.")


@dataclass(frozen=True)
class Command:
    """The declaration of a command. Creating one registers it in `COMMANDS`.

    Attributes:
        name: The words after `trajcal`. Empty for a function that only the Python API has.
        function: The implementation, usually a lazy import. It receives the arguments by name, and `settings=` if the
            command has options.
        help: One sentence for `--help` and for the buttons that run the command.
        settings: The model that declares and validates the options.
        arguments: The positional arguments.
        access: How the study is opened. Unless it is `reads`, `function` receives a draft that is then committed.
        sharded: Whether the command can run on a Dask cluster.
        accepts_damaged_study: Whether the command skips the maintenance hooks, which need a readable manifest.
        accepts_full_disk: Whether the command also runs if the maintenance hooks fail for lack of disk space.
        format_result: Yields the lines that the command line prints for the result of `function`.
    """

    name: str
    function: Callable[..., Any]
    help: str
    settings: type[Settings] = Settings
    arguments: tuple[Argument, ...] = (STUDY,)
    _: KW_ONLY
    access: Literal["reads", "derives", "imports", "deletes"] = "derives"
    sharded: bool = False
    accepts_damaged_study: bool = False
    accepts_full_disk: bool = False
    format_result: Callable[[Any], Iterable[OutputLine]] | None = None

    def __post_init__(self) -> None:
        COMMANDS_BY_FUNCTION[self.python_name] = self
        if self.name:
            COMMANDS[self.name] = self

    @property
    def python_name(self) -> str:
        """The name of the command's function in the Python API."""
        return self.function.name if isinstance(self.function, LazyImport) else self.function.__name__

    def run(self, **values: Any) -> Any:
        """Validate the options, open the study, call the implementation and commit its changes.

        Args:
            **values: Arguments and options by name. A pandas or GeoPandas frame is accepted in place of a file.

        Returns:
            The result of `function`.
        """
        with ExitStack() as stack:
            if frame_names := [name for name, value in values.items() if hasattr(value, "to_parquet")]:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                values |= {name: _write_frame(values[name], name, directory) for name in frame_names}
            names = [argument.name for argument in self.arguments if argument.name in values]
            arguments = {name: values.pop(name) for name in names}
            settings = self.settings.from_options(values)
            if self.settings.model_fields:
                arguments["settings"] = settings
            function = resolve_import(self.function)
            implementation = getattr(function, "__wrapped__", function)  # without the Python API's wrapper
            if "study" not in arguments:
                return implementation(**arguments)
            return self._run_on_study(implementation, as_study(arguments.pop("study")), arguments)

    def _run_on_study(self, implementation: Callable[..., Any], study: Study, arguments: dict[str, Any]) -> Any:
        self._run_maintenance_hooks(study)
        if self.access == "reads":
            if study.exists:
                check_worker_access(study.path)
            return implementation(study, **arguments)
        with study.open_draft(self.access) as draft:
            check_worker_access(draft.path)
            result = implementation(draft, **arguments)
            for hook in PRE_COMMIT_HOOKS.values():
                hook(draft)
        if self.access == "imports" or self.accepts_full_disk:  # it may have added expired days, or freed space
            self._run_maintenance_hooks(study)
        return result

    def _run_maintenance_hooks(self, study: Study) -> None:
        if self.accepts_damaged_study or not study.exists or study.is_draft:
            return
        with suppress(DiskFullError) if self.accepts_full_disk else nullcontext():
            for manifest_key, hook in MAINTENANCE_HOOKS.items():
                if manifest_key in study.manifest:
                    hook(study)

    def run_with_stored_settings(self, study: Study, settings: Mapping[str, Any]) -> Any:
        """Run the command with stored settings.

        Args:
            study: The study to run it on.
            settings: Stored settings. Keys that are not options of this command are ignored.
        """
        options = {name: value for name, value in settings.items() if name in self.settings.model_fields}
        return self.run(study=study, **options)

    def format_command_line(self, values: Mapping[str, Any]) -> str:
        """Return the shell command that is equivalent to `run(**values)`.

        Args:
            values: Arguments and options by name. Options that equal their default are omitted.
        """
        tokens = ["trajcal", *self.name.split()]
        for argument in self.arguments:
            value = values.get(argument.name)
            if argument.kind != "python" and value is not None:
                tokens += map(str, value) if isinstance(value, list) else [str(value)]
        for name, field in self.settings.model_fields.items():
            value = values.get(name)
            value = tuple(value) if isinstance(value, list) else value
            if value is not None and value != field.default:
                tokens += _format_option(name, value)
        return shlex.join(tokens)


def as_study(study: Study | str | Path) -> Study:
    """Return a `Study` for a study or its path.

    Args:
        study: A `Study`, which is returned unchanged, or the path of a study directory.
    """
    from trajcal.study import Study  # deferred, so that `trajcal --help` does not import the locking library

    return study if isinstance(study, Study) else Study(study)


def _write_frame(frame: Any, argument_name: str, directory: Path) -> Path:
    """Write a pandas or GeoPandas frame to a Parquet file, so that the file readers handle it."""
    path = directory / f"{'table' if argument_name == 'files' else argument_name}.parquet"
    frame.reset_index(drop=not any(frame.index.names)).to_parquet(path)
    return path


def _format_option(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [to_flag(name if value else f"no_{name}")]
    if isinstance(value, dict):
        return [token for role, column in value.items() for token in (to_flag(name), f"{role}={column}")]
    if isinstance(value, tuple):
        return [to_flag(name), ",".join(map(str, value))]
    return [to_flag(name), str(value)]
