"""The paper's three recurrent models."""

from typing import Any

import numpy as np
import torch
from torch import nn

from trajcal.base.days import SLOTS_PER_DAY
from trajcal.base.devices import to_tensor
from trajcal.base.tracks import Tracks
from trajcal.prediction.interface import CityStatistics, find_first_rows
from trajcal.prediction.network import GAP_BIN_COUNT, Batch, Network, VisitWindows
from trajcal.quality.layers import LayerConfig


class VisitEmbedding(nn.Module):
    """Concatenates a visit's place embedding with the sum of its time (slot and day type) and gap embeddings."""

    def __init__(self, place_count: int, shape: LayerConfig) -> None:
        super().__init__()
        self.place = nn.Embedding(place_count, shape.place_width)
        self.time = nn.Embedding(2 * SLOTS_PER_DAY, shape.time_width)
        self.gap = nn.Embedding(GAP_BIN_COUNT, shape.time_width)
        self.width = shape.place_width + shape.time_width

    def forward(self, batch: Batch) -> torch.Tensor:
        """Embed visits as [window, step, width].

        Args:
            batch: Windows of visits.
        """
        time = self.time(batch.slot + SLOTS_PER_DAY * (batch.weekday >= 5)) + self.gap(batch.gap)
        return torch.cat([self.place(batch.place), time], dim=-1)


class RNN(Network):
    """The paper's variant of ST-RNN: one recurrent layer over place ids and times, with no coordinates."""

    is_capturable = True

    def __init__(self, city: CityStatistics, shape: LayerConfig) -> None:
        super().__init__(city, shape)
        self.embed = VisitEmbedding(city.places, shape)
        self.recur = shape.build_recurrent_layer(self.embed.width)
        self.decode = nn.Sequential(nn.Dropout(shape.dropout), nn.Linear(shape.width, city.places))

    def forward(self, batch: Batch) -> torch.Tensor:
        """Compute logits [query, place].

        Args:
            batch: Windows of visits.
        """
        return self.decode(batch.select_queries(self.recur(self.embed(batch))[0]))


class DeepTransport(Network):
    """Song et al. 2016: an encoding layer, two recurrent layers that share their weights, and a decoding layer."""

    is_capturable = True

    def __init__(self, city: CityStatistics, shape: LayerConfig) -> None:
        super().__init__(city, shape)
        embed = VisitEmbedding(city.places, shape)
        self.encode = nn.Sequential(embed, nn.Linear(embed.width, shape.width))
        self.recur = shape.build_recurrent_layer(shape.width)
        self.decode = nn.Sequential(nn.Dropout(shape.dropout), nn.Linear(shape.width, city.places))

    def forward(self, batch: Batch) -> torch.Tensor:
        """Compute logits [query, place].

        Args:
            batch: Windows of visits.
        """
        return self.decode(batch.select_queries(self.recur(self.recur(self.encode(batch))[0])[0]))


class DeepMove(Network):
    """A simplified DeepMove (Feng et al. 2018): a recurrent layer whose state attends to the embedded history.

    The original attends to the whole history, averaged by time of week, and embeds the user. This one attends to the
    last 96 visits, which are encoded once per window and shared by all of its steps, under a causal mask.
    """

    history_length = 96
    is_capturable = True

    def __init__(self, city: CityStatistics, shape: LayerConfig) -> None:
        super().__init__(city, shape)
        self.embed = VisitEmbedding(city.places, shape)
        self.recur = shape.build_recurrent_layer(self.embed.width)
        self.remember = nn.Sequential(nn.Linear(self.embed.width, shape.width), nn.Tanh())
        self.decode = nn.Sequential(nn.Dropout(shape.dropout), nn.Linear(2 * shape.width, city.places))

    def prepare_batch(self, visits: Tracks, windows: VisitWindows, context_length: int) -> Any:
        """Build the batch, the visits before each window, and the mask of those that are not padding.

        Args:
            visits: Visits, sorted by user and time.
            windows: Rows to predict from.
            context_length: Maximum number of earlier visits to prepend to each window.
        """
        batch = super().prepare_batch(visits, windows, context_length)
        first = find_first_rows(visits, windows.start)
        begin = np.maximum(windows.start - context_length, first)
        # The CPU skips steps that are all padding. A GPU keeps one shape, for its graph.
        longest_history = max((begin - first).max(), 1) if self.device.type == "cpu" else np.inf
        grid = begin[:, None] + np.arange(-min(self.history_length, longest_history), 0)
        is_valid = grid >= first[:, None]
        past = Batch.from_visits(visits, np.maximum(grid, first[:, None]), np.ones(1, bool))  # its queries are unused
        return batch, past, to_tensor(is_valid)

    def forward(self, inputs: tuple[Batch, Batch, torch.Tensor]) -> torch.Tensor:
        """Compute logits [query, place].

        Args:
            inputs: Result of `prepare_batch`.
        """
        batch, past, is_valid = inputs
        embedded = self.embed(batch)
        state = self.recur(embedded)[0]
        step_count = embedded.shape[1]
        memory = self.remember(torch.cat([self.embed(past), embedded], dim=1))
        causal_mask = torch.ones(step_count, step_count, dtype=torch.bool, device=embedded.device).tril()
        mask = torch.cat(
            [is_valid[:, None].expand(-1, step_count, -1), causal_mask.expand(len(embedded), -1, -1)], dim=2
        )
        # add the dimension of the single head
        query, memory, mask = (tensor[:, None] for tensor in (state, memory, mask))
        attended = nn.functional.scaled_dot_product_attention(query, memory, memory, mask)[:, 0]
        return self.decode(batch.select_queries(torch.cat([state, attended], dim=-1)))
