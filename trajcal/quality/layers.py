"""The layer configuration that the paper's scorer and its predictors share."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class LayerConfig:
    """Layer sizes, dropout rate and type of recurrent layer. The defaults are those of the paper's Table 4."""

    width: int = 300
    place_width: int = 256
    time_width: int = 16
    dropout: float = 0.5
    cell: str = "gru"

    def build_recurrent_layer(self, input_size: int) -> nn.Module:
        """Build a batch-first GRU or LSTM with `width` hidden units.

        Args:
            input_size: Number of input features per step.
        """
        return {"gru": nn.GRU, "lstm": nn.LSTM}[self.cell](input_size, self.width, batch_first=True)
