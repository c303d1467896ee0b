"""Settings of scoring and of the strict filter."""

from typing import Literal, Self, get_args

from pydantic import model_validator

from trajcal.base.settings import Device, OptionalFile, Settings, option

ScorerName = Literal["consistency", "paper"]
SCORERS: tuple[str, ...] = get_args(ScorerName)
LOW_SCORE_THRESHOLD = 0.3  # this and the next are the paper's thresholds
HIGH_SCORE_THRESHOLD = 0.7
LAYER_OPTIONS = ("width", "place_width", "time_width", "dropout", "cell")


class NeuralNetworkSettings(Settings):
    seed: int = option(0, "Random seed. Results are reproducible on the same CPU.", ge=0, lt=2**31)
    device: Device = option("auto", "Training device. Auto selects a GPU if one is available.")
    cell: Literal["gru", "lstm"] = option("gru", "Type of recurrent layer in the paper's networks.")
    width: int = option(300, "Hidden size of the paper's networks.", ge=4, le=4_096)
    place_width: int = option(256, "Size of the place embedding in the paper's networks.", ge=2, le=4_096)
    time_width: int = option(16, "Size of the time embedding in the paper's networks.", ge=2, le=512)
    dropout: float = option(0.5, "Dropout rate of the paper's networks.", ge=0, lt=1)


class ScoreSettings(NeuralNetworkSettings):
    scorer: ScorerName = option("consistency", "Consistency of a stationary phone's site, or the paper's network.")
    margin: float = option(0.3, "The margin θ of the paper's hinge loss.", gt=0, lt=1)
    batch_size: int = option(128, "Users per training step of the paper's scorer.", ge=2, le=65_536)
    steps: int | None = option(
        None, "Training steps of the paper's scorer. By default, it stops early on held-out pairs.", ge=1, le=10**6
    )
    trained_in: OptionalFile = option(None, "Another study whose typical outlier rate scales the consistency scores.")

    @model_validator(mode="after")
    def _check_scorer_is_transferable(self) -> Self:
        if self.trained_in and self.scorer == "paper":
            raise ValueError(
                "--trained-in cannot be combined with --scorer paper, which is tied to its own city's blocks"
            )
        return self


class SelectSettings(Settings):
    min_training_days: int = option(2, "Minimum number of training days on which a user has records.", ge=0)
    min_hours: int = option(6, "Minimum number of distinct hours with records on a test day.", ge=1, le=24)
    max_noise_share: float = option(0.15, "Maximum share of a test day's records that cleaning corrected.", ge=0, le=1)
    max_speed_kmh: float = option(200, "Maximum speed, in km/h, of any jump of over 5 km on a test day.", gt=0)
    modes: int = option(5, "Number of temporal modes (k-means clusters).", ge=2, le=12)
