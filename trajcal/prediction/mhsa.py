"""The multi-head self-attention model of Hong, Zhang, Schindler and Raubal 2023."""

import math

import torch
from torch import nn

from trajcal.base.days import SLOTS_PER_DAY
from trajcal.prediction.interface import CityStatistics
from trajcal.prediction.network import GAP_BIN_COUNT, Batch, Network
from trajcal.quality.layers import LayerConfig

_WIDTH = 64
_HEAD_COUNT = 8
_LAYER_COUNT = 2
_USER_EMBEDDING_COUNT = 4_096  # beyond this many users, some share an embedding


class MHSA(Network):
    """A causal Transformer encoder over embedded visits, followed by a user embedding and a residual block.

    It differs from the paper in three ways. The gap before a visit replaces its duration, which is unknown at
    prediction time. There is no land-use input. The residual block has layer normalisation, because batch
    normalisation would make one step's output depend on later steps of the window.
    """

    is_capturable = True
    positions: torch.Tensor

    def __init__(self, city: CityStatistics, shape: LayerConfig) -> None:
        super().__init__(city, shape)
        self.place = nn.Embedding(city.places, _WIDTH)
        self.slot = nn.Embedding(SLOTS_PER_DAY, _WIDTH)
        self.weekday = nn.Embedding(7, _WIDTH)
        self.gap = nn.Embedding(GAP_BIN_COUNT, _WIDTH)
        self.user = nn.Embedding(_USER_EMBEDDING_COUNT, _WIDTH)
        self.dropout = nn.Dropout(0.1)
        layer = nn.TransformerEncoderLayer(_WIDTH, _HEAD_COUNT, 4 * _WIDTH, 0.1, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, _LAYER_COUNT, nn.LayerNorm(_WIDTH), enable_nested_tensor=False)
        self.residual = nn.Sequential(
            nn.Linear(_WIDTH, 2 * _WIDTH), nn.ReLU(), nn.Dropout(0.2), nn.Linear(2 * _WIDTH, _WIDTH), nn.Dropout(0.2)
        )
        self.decode = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, city.places))
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        self.register_buffer("positions", _make_positional_encoding(self.window), persistent=False)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Compute logits [query, place].

        Args:
            batch: Windows of visits.
        """
        visits = self.place(batch.place) + self.slot(batch.slot) + self.weekday(batch.weekday) + self.gap(batch.gap)
        step_count = visits.shape[1]
        inputs = self.dropout(visits * math.sqrt(_WIDTH) + self.positions[:step_count])
        causal_mask = torch.ones(step_count, step_count, dtype=torch.bool, device=self.device).triu(1)
        encoded = self.encoder(inputs, mask=causal_mask, is_causal=True)
        user = self.user(batch.user % _USER_EMBEDDING_COUNT) * math.sqrt(_WIDTH)
        state = self.dropout(batch.select_queries(encoded + user[:, None]))
        return self.decode(state + self.residual(state))


def _make_positional_encoding(step_count: int) -> torch.Tensor:
    """Return the sinusoidal positional encoding of Vaswani et al. 2017, [step, width]."""
    angles = torch.arange(step_count)[:, None] * 10_000 ** -(torch.arange(0, _WIDTH, 2) / _WIDTH)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
