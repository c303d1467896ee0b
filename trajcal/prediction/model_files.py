"""Model files: the weights of a network without parameters per user or place, for use in another study."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from trajcal.base.errors import InputError

if TYPE_CHECKING:
    from torch import nn

_KIND_KEY = "trajcal_model"
_COMMANDS_BY_KIND = {
    "routine": "`trajcal train`",
    "days-ahead": "`trajcal predict --days N`",
    "next-slot": "`trajcal predict` without `--days`",
}


def write_model_file(path: Path, kind: str, weights: Mapping[str, np.ndarray]) -> None:
    """Write a safetensors file that holds the weights and their kind, and nothing else of the study.

    Args:
        path: Output file.
        kind: `routine`, `days-ahead` or `next-slot`.
        weights: The network's state. The offset for unseen places is reset, because it depends on the study's split.
    """
    arrays = {name: np.zeros_like(array) if name == "unseen" else array for name, array in weights.items()}
    save_file(arrays, path, {_KIND_KEY: kind})


def check_model_file(path: Path, kind: str) -> None:
    """Raise `InputError` unless a file is a model file of the expected kind.

    Args:
        path: The value of `--pretrained`.
        kind: `routine`, `days-ahead` or `next-slot`.
    """
    if not path.is_file():
        raise InputError(f"--pretrained {path} is not a file.")
    try:
        with safe_open(path, "numpy") as file:
            stored_kind = (file.metadata() or {}).get(_KIND_KEY)
    except SafetensorError:
        stored_kind = None
    if stored_kind not in _COMMANDS_BY_KIND:
        raise InputError(f"--pretrained {path.name} is damaged, or was not written by `trajcal runs export`.")
    if stored_kind != kind:
        raise InputError(f"--pretrained {path.name} holds a model for {_COMMANDS_BY_KIND[stored_kind]}.")


def load_model_file(network: "nn.Module", path: Path) -> None:
    """Load a model file's weights into a network, or raise `InputError` if they do not fit.

    Args:
        network: Network of the file's kind.
        path: A file that has passed `check_model_file`.
    """
    from safetensors.torch import load_file

    weights = load_file(path)
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    if shapes != {name: tensor.shape for name, tensor in network.state_dict().items()}:
        raise InputError(f"--pretrained {path.name} has other layers than this release's network. Export it again.")
    if not all(tensor.float().isfinite().all() for tensor in weights.values()):
        raise InputError(f"--pretrained {path.name} has weights that are not finite.")
    network.load_state_dict(weights)
