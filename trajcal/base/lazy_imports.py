"""Imports that type checkers, editors and import-linter follow, but that run only on first use.

A module lists them under `if TYPE_CHECKING:` and calls `bind_lazy_imports(globals())` in the `else` branch. The
`lazy from` statement of Python 3.15 does the same, but is not available on 3.14.
"""

import ast
import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LazyImport:
    """A function or class that is imported when it is first called or resolved."""

    module_name: str
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve_import(self)(*args, **kwargs)


def resolve_import[Target](target: Target) -> Target:
    """Return the object that a lazy import refers to.

    Args:
        target: A `LazyImport`. Any other object is returned unchanged.
    """
    if isinstance(target, LazyImport):
        return getattr(importlib.import_module(target.module_name), target.name)
    return target


def parse_lazy_imports(namespace: dict[str, Any]) -> dict[str, LazyImport]:
    """Return a module's `from ... import ...` statements under `if TYPE_CHECKING:`, keyed by the name that they bind.

    Args:
        namespace: The module's `globals()`.
    """
    spec = namespace["__spec__"]
    return {
        alias.asname or alias.name: LazyImport(statement.module, alias.name)
        for node in ast.parse(spec.loader.get_source(spec.name)).body
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for statement in node.body
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
    }


def bind_lazy_imports(namespace: dict[str, Any]) -> None:
    """Bind each name that a module imports under `if TYPE_CHECKING:` to a `LazyImport`.

    Args:
        namespace: The module's `globals()`, which is modified.
    """
    namespace.update(parse_lazy_imports(namespace))
