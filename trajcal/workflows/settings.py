"""Settings of the commands that run several steps."""

from typing import Self

from pydantic import model_validator

from trajcal.base.settings import NameList, Settings, option
from trajcal.blocks.settings import BlockSettings
from trajcal.ingest.settings import ImportSettings
from trajcal.quality.settings import NeuralNetworkSettings


class RunSettings(BlockSettings, ImportSettings):
    """Import and block settings together."""


class UpdateSettings(Settings):
    only: NameList = option((), "Update only these results, as `trajcal status` names them, and their inputs.")
    refit: bool = option(False, "Refit the network model before the update, and retrain the last model after it.")


class CheckSettings(Settings):
    repair: bool = option(False, "Restore the manifest, and rebuild damaged results.")


class ModelExportSettings(Settings):
    run: str | None = option(None, "Id of a run of the model routine. By default, the last one trained.")
    forecast: bool = option(False, "Export the network of the last `trajcal predict` instead of a run.")

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if self.run and self.forecast:
            raise ValueError("Choose only one of --run and --forecast")
        return self


class ReproduceSettings(NeuralNetworkSettings):
    seeds: int = option(3, "Number of consecutive seeds for each network and its scorer.", ge=1, le=100)
    rounds: int = option(30, "Maximum training rounds of each network.", ge=1, le=10_000)
    steps: int | None = option(None, "Training steps of the scorer. By default, it stops early.", ge=1, le=10**6)
