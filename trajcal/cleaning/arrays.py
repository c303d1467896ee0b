"""Conversion of columns to the array layout that the Numba kernels are compiled for."""

import numpy as np

from trajcal.base.tracks import Tracks


def ensure_writable(tracks: Tracks) -> Tracks:
    """Return `tracks` with C-contiguous, writable columns, copying only where necessary.

    Numba treats a read-only array as a distinct type, so stored columns would trigger a second compilation of each
    kernel.

    Args:
        tracks: Records whose columns may be read-only or strided.
    """
    return Tracks({name: np.require(column, requirements=("C", "W")) for name, column in tracks.columns.items()})
