"""Generation of docs/reference.md and docs/glossary.md from the declarations, by `make reference`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from trajcal.base.settings import to_flag
from trajcal.catalog import COMMANDS, EXPORTS
from trajcal.charts import glossary
from trajcal.pipeline.command import Command

_INTRODUCTION = """# Reference

<!-- Written by `make reference`. -->

Each command is one Python function, which takes the same options with underscores for hyphens, and frames wherever it
takes files. Every command has `--json`. Those marked *sharded* have `--scheduler ADDRESS`. A missing earlier step runs
with its defaults, and a stale one with its last settings. [Privacy](privacy.md) covers `trajcal app`.
"""


def _format_default(field: Any) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(
            f"**{choice}**" if choice == field.default else choice for choice in get_args(field.annotation)
        )
    if field.is_required():
        return "required"
    if isinstance(field.default, bool):
        return "on" if field.default else "off"
    if isinstance(field.default, tuple):
        return ",".join(map(str, field.default))
    return "" if field.default in (None, {}) else str(field.default)


def _format_section(command: Command) -> Iterator[str]:
    arguments = [argument for argument in command.arguments if argument.kind != "python"]
    placeholders = [
        f"[{argument.name.upper()}]" if argument.optional else argument.name.upper() for argument in arguments
    ]
    yield f"\n## {' '.join(['trajcal', command.name, *placeholders])}\n"
    yield f"{command.help} Python: `trajcal.{command.python_name}`." + (" *Sharded.*" if command.sharded else "")
    if command.name == "run":
        yield "\nIt takes the options of `import` and `blocks`."
    elif command.settings.model_fields:
        yield "\n| Option | Default | Meaning |\n|---|---|---|"
        for name, field in command.settings.model_fields.items():
            yield f"| `{name if field.exclude else to_flag(name)}` | {_format_default(field)} | {field.description} |"
    if command.name == "export":
        individual = [name for name, (_, export) in EXPORTS.items() if export.individual]
        yield f"\nTables about individuals: {', '.join(f'`{name}`' for name in individual)}."
        yield f"Others: {', '.join(f'`{name}`' for name in EXPORTS if name not in individual)}."
        yield "[Exports](exports.md) lists their columns. `trajcal.table(study, name)` returns one as a frame."


def format_reference() -> str:
    """Return the Markdown of the reference page."""
    return _INTRODUCTION + "".join(f"{line}\n" for command in COMMANDS.values() for line in _format_section(command))


if __name__ == "__main__":
    Path("docs/reference.md").write_text(format_reference(), encoding="utf-8")
    Path("docs/glossary.md").write_text(glossary.render_glossary(), encoding="utf-8")
