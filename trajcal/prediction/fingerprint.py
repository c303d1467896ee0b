"""Fingerprinting of a user-defined network, so that a stored run is reused only for the same code and values."""

import dis
import hashlib
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from trajcal.base.files import hash_json

_SCALAR_TYPES = (bool, int, float, complex, str, type(None), type(...))
_UNREADABLE = "<unreadable>"  # token of a value whose state cannot be read, such as an open file


class NetworkFingerprint(NamedTuple):
    """Two digests of a network. Runs with equal `code` are one method; a run is reused only if `state` is equal too."""

    code: str  # of the bytecode, the values that it refers to, and the layers' sizes and scalar attributes
    state: str  # of the initial tensors; random if the code refers to a value that cannot be read


def compute_fingerprint(network: nn.Module) -> NetworkFingerprint:
    """Hash a network's code and initial state. No source file is needed, and comments and layout are ignored.

    The code is followed through all functions, classes, objects and modules that are not in an installed library. The
    initial state covers what the constructor read from elsewhere, such as a file.

    Args:
        network: An untrained instance on the CPU, constructed with a fixed seed.
    """
    layers = [
        (name, {key: value for key, value in vars(layer).items() if type(value) in (*_SCALAR_TYPES, tuple)})
        for name, layer in network.named_modules()
    ]
    tensors = dict([*network.named_parameters(), *network.named_buffers()])
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    tokenizer = _Tokenizer(type(network).__module__.partition(".")[0])
    code = list(tokenizer.iter_tokens((type(network), layers, shapes), {}))
    inherited_names = vars(nn.Module()).keys()
    attributes = {name: value for name, value in vars(network).items() if name not in inherited_names}
    state = list(tokenizer.iter_tokens((tensors, attributes), {}))
    is_complete = _UNREADABLE not in code and _UNREADABLE not in state
    return NetworkFingerprint(hash_json(code), hash_json(state) if is_complete else secrets.token_hex(8))


class _Tokenizer:
    """Serialises code and values as strings. Code in an installed library other than `package` is only named."""

    def __init__(self, package: str) -> None:
        self.package = package

    def _is_library_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        path = Path(getattr(sys.modules.get(package), "__file__", None) or "")
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        return package != self.package and (is_installed or package in {"trajcal", *sys.stdlib_module_names})

    def iter_tokens(
        self, value: object, visited: dict[int, object], names: frozenset[str] = frozenset()
    ) -> Iterator[str]:
        """Serialise a value.

        Args:
            value: Any object.
            visited: The objects already serialised, by id, which breaks cycles.
            names: The names that the enclosing code mentions. Only these attributes of a module are included.
        """
        if type(value) in _SCALAR_TYPES:
            yield repr(value)
        elif isinstance(value, bytes | bytearray):
            yield hashlib.sha256(value).hexdigest()
        elif isinstance(value, frozenset | set):
            yield from sorted(token for item in value for token in self.iter_tokens(item, dict(visited), names))
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            yield from self.iter_tokens((str(value.dtype), tuple(value.shape), content), visited)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from self.iter_tokens((str(value.dtype), value.shape, value.tobytes()), visited)
        elif type(value) in (tuple, list, dict) and id(value) not in visited:
            assert isinstance(value, tuple | list | dict)
            visited[id(value)] = value
            yield f"{type(value).__name__} of {len(value)}"
            for item in list(value.items() if isinstance(value, dict) else value):
                yield from self.iter_tokens(item, visited, names)
            del visited[id(value)]
        elif isinstance(value, ModuleType):
            yield value.__name__
            if not self._is_library_module(value.__name__):
                members = {name: vars(value)[name] for name in sorted(names & vars(value).keys())}
                for name, member in members.items():
                    yield from self.iter_tokens(member, visited, names - {name})
        else:
            yield value.__name__ if isinstance(value, type | FunctionType) else type(value).__name__
            if id(value) not in visited:
                visited[id(value)] = value  # the reference keeps the id of a temporary object from being reused
                try:
                    definition, inner_names = self._get_definition(value)
                except Exception:  # `__reduce_ex__` of an arbitrary class may raise anything
                    yield _UNREADABLE
                else:
                    yield from self.iter_tokens(definition, visited, names | inner_names)

    def _get_definition(self, value: object) -> tuple[object, frozenset[str]]:
        """Return the values that define an object and, for a function, the names that its code mentions."""
        definition: object
        if isinstance(value, FunctionType):
            return self._get_function_definition(value)
        if isinstance(value, CodeType):
            definition = value.co_code, value.co_names, value.co_consts
        elif isinstance(value, staticmethod | classmethod | property):
            definition = value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, type) and self._is_library_module(value.__module__):
            definition = value.__module__
        elif isinstance(value, type):
            definition = (
                value.__bases__,
                {name: member for name, member in vars(value).items() if _is_member(name, member)},
            )
        else:
            reduced = value.__reduce_ex__(4)  # the state that pickle would store
            if isinstance(reduced, str):  # a global name, as of a compiled or cached function
                definition = reduced, getattr(value, "__wrapped__", None)
            else:
                definition = type(value), [list(part) if isinstance(part, Iterator) else part for part in reduced]
        return definition, frozenset()

    def _get_function_definition(self, function: FunctionType) -> tuple[object, frozenset[str]]:
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                cells.append(cell.cell_contents)
        if self._is_library_module(
            function.__globals__.get("__name__", "")
        ):  # a decorator's closure may hold the user's function
            return (function.__module__, [cell for cell in cells if isinstance(cell, FunctionType)]), frozenset()
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        names = frozenset(name for code in codes for name in code.co_names)
        strings = frozenset(constant for code in codes for constant in code.co_consts if isinstance(constant, str))
        scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_NAME": function.__globals__, "IMPORT_NAME": sys.modules}
        referenced = {
            instruction.argval: scopes[instruction.opname].get(instruction.argval)
            for code in codes
            for instruction in dis.get_instructions(code)
            if instruction.opname in scopes
        }
        variables = {name: os.environ.get(name) for name in sorted(strings)} if names & {"environ", "getenv"} else {}
        definition = function.__code__, function.__defaults__, function.__kwdefaults__, cells, referenced, variables
        return definition, names | strings


def _is_member(name: str, member: object) -> bool:
    """Test whether a class attribute can affect behaviour, unlike line numbers, annotations and caches."""
    return not name.startswith(("__annotate", "_abc_")) and (callable(member) or not name.startswith("__"))
