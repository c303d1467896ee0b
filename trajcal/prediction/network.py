"""The base class of neural next-place models, including user-defined ones, and its input batches."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from trajcal.base.days import to_weekday
from trajcal.base.devices import lock_device, move_tensors, to_tensor
from trajcal.base.tracks import Tracks, concatenate_ranges, mark_run_starts
from trajcal.prediction.evaluation import MAX_TOP_K, rank_scores
from trajcal.prediction.interface import CityStatistics, compute_chunk_size, find_first_rows, iter_chunks
from trajcal.prediction.prefetch import count_loader_threads, map_with_prefetch
from trajcal.quality.layers import LayerConfig

GAP_BIN_COUNT = 12
_GPU_CHUNK_SCALE = 8  # rows scored at once on a GPU, relative to the CPU
_GAP_EDGES_US = 60e6 * np.array([15, 45, 75, 105, 150, 210, 330, 480, 720, 1_440, 4_320])


class VisitWindows(NamedTuple):
    """Runs of consecutive rows of one user. The target of each row is the visit that follows it."""

    start: np.ndarray
    length: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, visits: Tracks, max_length: int, phase: int = 0) -> "VisitWindows":
        """Split rows into windows that span neither two users nor a gap in the indices.

        Args:
            rows: Sorted indices into `visits`.
            visits: Visits, sorted by user and time.
            max_length: Maximum number of rows in a window.
            phase: Shortens the first window of each run by this many rows, to vary the boundaries between rounds.
        """
        positions = np.arange(len(rows))
        is_run_start = mark_run_starts(rows - positions, visits["user"][rows])
        run_offset = positions - np.maximum.accumulate(np.where(is_run_start, positions, 0))
        starts = np.flatnonzero(is_run_start | ((run_offset + phase) % max_length == 0))
        return cls(rows[starts], np.diff(starts, append=len(rows)))

    def select_windows(self, index: np.ndarray | slice) -> "VisitWindows":
        """Return a subset of the windows.

        Args:
            index: Indices, mask or slice.
        """
        return VisitWindows(self.start[index], self.length[index])

    @property
    def rows(self) -> np.ndarray:
        return concatenate_ranges(self.start, self.length)


class Batch(NamedTuple):
    """Windows of visits as [window, step] tensors, padded at the end with copies of the last visit."""

    place: torch.Tensor
    slot: torch.Tensor  # the half hour of the day, from 0 to 47
    weekday: torch.Tensor
    gap: torch.Tensor  # time since the previous visit, as one of `GAP_BIN_COUNT` bins
    query_positions: torch.Tensor  # positions in the flattened batch whose next place is predicted
    user: torch.Tensor  # [window]: the user index

    @classmethod
    def from_visits(cls, visits: Tracks, grid: np.ndarray, is_query: np.ndarray) -> "Batch":
        """Gather visits into CPU tensors.

        Args:
            visits: Visits, sorted by user and time.
            grid: Indices [window, step] into `visits`. Each window belongs to one user.
            is_query: Mask [window, step] of the positions whose next place is predicted.
        """
        previous = np.maximum(grid - 1, find_first_rows(visits, grid[:, :1]))
        gap = np.searchsorted(_GAP_EDGES_US, visits["time"][grid] - visits["time"][previous])
        columns = visits["seen"][grid], visits["slot"][grid], to_weekday(visits["day"][grid]), gap
        arrays = *columns, np.flatnonzero(is_query), visits["user"][grid[:, 0]]
        return cls(*(to_tensor(array.astype(np.int64, copy=False)) for array in arrays))

    def select_queries(self, values: torch.Tensor) -> torch.Tensor:
        """Select the query positions of a tensor, giving [query, ...].

        Args:
            values: Tensor [window, step, ...].
        """
        return values.flatten(0, 1).index_select(0, self.query_positions)


class RowPredictions(NamedTuple):
    """A network's loss and best predictions, with one value per query row."""

    loss: np.ndarray
    top_place: np.ndarray  # the most probable place
    top_move: np.ndarray  # the most probable place other than the current one


def rank_logits(logits: torch.Tensor, current: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Compute the results of `rank_places` on the device of the arguments.

    Args:
        logits: Scores [row, place].
        current: Current place of each row.
        actual: Target place of each row.
    """
    target_logits = logits.gather(1, actual.long()[:, None])
    is_later = torch.arange(logits.shape[1], device=logits.device) >= actual[:, None]
    outranks = ~((logits < target_logits) | ((logits == target_logits) & is_later))
    rank = 1 + outranks.sum(dim=1)
    move_rank = (rank - outranks.gather(1, current.long()[:, None])[:, 0].long()) * (actual != current)
    top_places = logits.argsort(dim=1, descending=True, stable=True)[:, :MAX_TOP_K]
    return nn.functional.pad(top_places, (0, MAX_TOP_K - top_places.shape[1]), value=-1), rank, move_rank


class Network(nn.Module):
    """A neural next-place model. Subclass it and define `forward(batch)`; weighting, training and evaluation are
    inherited.

    `forward` returns logits [window, step, place], or [query, place] for the query positions alone. The logits at
    a step may depend only on that step and earlier ones.
    """

    window = 32  # visits in one training instance
    batch_size = 32
    learning_rate = 2e-3
    weight_decay = 1e-5
    max_round_targets = 200_000
    fine_tunes_on_validation_days = False  # whether the last rounds also train on the validation days
    # Whether a CUDA graph may replay a training step. `forward` must then not read Python values that change, nor copy
    # to or from the host, and its result must not depend on windows of zeros that are appended to the batch.
    is_capturable = False

    def __init__(self, city: CityStatistics, shape: LayerConfig) -> None:
        super().__init__()
        self.city = city

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def prepare_batch(self, visits: Tracks, windows: VisitWindows, context_length: int) -> Any:
        """Build the input of `forward`, as CPU tensors. This may run in a background thread.

        Args:
            visits: Visits, sorted by user and time.
            windows: Rows to predict from.
            context_length: Maximum number of earlier visits to prepend to each window.
        """
        begin = np.maximum(windows.start - context_length, find_first_rows(visits, windows.start))[:, None]
        stop = (windows.start + windows.length)[:, None]
        grid = begin + np.arange((stop - begin).max())
        is_query = (grid >= windows.start[:, None]) & (grid < stop)
        return Batch.from_visits(visits, np.minimum(grid, stop - 1), is_query)

    def compute_logits(self, batch: Any) -> torch.Tensor:
        """Run `forward` and return logits [query, place].

        Args:
            batch: Result of `prepare_batch`, on the network's device.
        """
        logits = self(batch)
        return batch.select_queries(logits) if logits.dim() == 3 else logits

    def prepare_training_batch(self, visits: Tracks, windows: VisitWindows) -> Any:
        """Build the input of `compute_losses`, as CPU tensors. This may run in a background thread.

        Args:
            visits: Visits, sorted by user and time.
            windows: Rows to predict from.
        """
        return self.prepare_batch(visits, windows, 0), to_tensor(visits["place"][windows.rows + 1].astype(np.int64))

    def compute_losses(self, training_batch: Any) -> torch.Tensor:
        """Compute the cross-entropy of each query.

        Args:
            training_batch: Result of `prepare_training_batch`, on the network's device.
        """
        batch, targets = training_batch
        return nn.functional.cross_entropy(self.compute_logits(batch), targets, reduction="none")

    def predict_scores(self, visits: Tracks, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield logits [row, place] in chunks. Each half window has the preceding half window as context.

        Args:
            visits: Visits, sorted by user and time.
            rows: Sorted indices of the visits whose successor is predicted.
        """
        return (logits for (logits,) in self._reduce_logits(visits, rows, (), lambda logits: (logits,)))

    def rank_rows(self, visits: Tracks, rows: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the results of `rank_places` in chunks. A GPU ranks the places itself, and returns no scores.

        Args:
            visits: Visits, sorted by user and time.
            rows: Sorted indices of the visits that precede a target.
        """
        if self.device.type == "cpu":
            return rank_scores(self, visits, rows)
        return self._reduce_logits(visits, rows, (0, 1), rank_logits)

    def evaluate_rows(self, visits: Tracks, rows: np.ndarray) -> RowPredictions:
        """Compute the loss and the best predictions for validation, on the network's device.

        Args:
            visits: Visits, sorted by user and time.
            rows: Sorted indices of the visits that precede a target.
        """

        def evaluate_logits(logits: torch.Tensor, current: torch.Tensor, target: torch.Tensor) -> Iterable[Any]:
            loss = nn.functional.cross_entropy(logits, target, reduction="none")
            return loss, logits.argmax(dim=1), logits.scatter(1, current[:, None], -torch.inf).argmax(dim=1)

        results = self._reduce_logits(visits, rows, (0, 1), evaluate_logits)
        return RowPredictions(*map(np.concatenate, zip(*results, strict=True)))

    def _reduce_logits(
        self, visits: Tracks, rows: np.ndarray, offsets: tuple[int, ...], reduce: Callable[..., Iterable[torch.Tensor]]
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield `reduce(logits, *places)` in chunks, where `places` are those of the rows shifted by each offset."""
        half_window = max(self.window // 2, 1)
        windows = VisitWindows.from_rows(rows, visits, half_window)
        row_count = min(compute_chunk_size(self.city.places), 2_048)
        row_count *= 1 if self.device.type == "cpu" else _GPU_CHUNK_SCALE

        def prepare_chunk(chunk: slice) -> tuple[Any, ...]:
            selected = windows.select_windows(chunk)
            places = (to_tensor(visits["place"][selected.rows + offset].astype(np.int64)) for offset in offsets)
            return self.prepare_batch(visits, selected, half_window), *places

        chunks = iter_chunks(len(windows.start), max(row_count // half_window, 1))
        return self._map_chunks(
            chunks, prepare_chunk, lambda batch, *places: reduce(self.compute_logits(batch), *places)
        )

    def _map_chunks(
        self, chunks: Iterable[slice], prepare: Callable[[slice], tuple[Any, ...]], infer: Callable[..., Iterable[Any]]
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield `infer(*prepare(chunk))` as arrays. `prepare` runs on the host, and `infer` on the device."""
        self.eval()
        for inputs in map_with_prefetch(prepare, chunks, count_loader_threads(self.device)):
            with lock_device(self.device), torch.inference_mode():
                results = tuple(tensor.cpu().numpy() for tensor in infer(*move_tensors(inputs, self.device)))
            yield results

    def copy(self) -> Self:
        """Return a deep copy that shares the city statistics. The call to `to` repacks recurrent weights for cuDNN."""
        return copy.deepcopy(self, {id(self.city): self.city}).to(self.device)
