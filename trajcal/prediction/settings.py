"""Settings of training and prediction."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from trajcal.base.settings import Converted, Device, NameList, OptionalFile, Settings, option, split_comma_list
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.quality.settings import LAYER_OPTIONS, NeuralNetworkSettings

if TYPE_CHECKING:
    ModelName = str
else:
    ModelName = Literal[tuple(MODELS)]


SWEEP_OPTIONS = ("model", "learning_rate", "batch_size", "rounds", *LAYER_OPTIONS)


class LabelSettings(Settings):
    name: str | None = option(None, "A name that comparisons show for the run and its other seeds.", max_length=80)
    notes: str | None = option(None, "Free text to store with the run.", max_length=2_000)


class TransferSettings(Settings):
    pretrained: OptionalFile = option(None, "Start from this model file, which `trajcal runs export` wrote.")
    fine_tune: bool = option(True, "Train the pretrained model further. Otherwise, apply it as it is.")

    @model_validator(mode="after")
    def _check_model_file_is_given(self) -> Self:
        if not (self.fine_tune or self.pretrained):
            raise ValueError("Turning off --fine-tune needs a model file in --pretrained")
        return self


class TrainSettings(LabelSettings, TransferSettings, NeuralNetworkSettings):
    model: ModelName = option("routine", "The next-place model.")
    calibrate: Literal["none", "consistency", "paper"] = option(
        "none",
        "Sample weights: by user consistency and move reliability if validation improves, or by the paper's scorer.",
    )
    normalise: bool = option(True, "Divide the paper's scores by their batch's mean (Equation 6).")
    strict: bool = option(False, "Test only on the users and days that the strict filter selects.")
    rounds: int = option(30, "Maximum training rounds. Stops early when validation loss plateaus.", ge=1, le=10_000)
    batch_size: int | None = option(
        None, "Instances per training step. Each model has its own default.", ge=1, le=65_536
    )
    learning_rate: float | None = option(None, "Initial learning rate. Each model has its own default.", gt=0, le=1)
    hyperparameters: dict[str, bool | int | float | str | None] = option(
        {}, "In Python: keyword arguments for the constructor of your own network.", exclude=True
    )

    @model_validator(mode="after")
    def _check_calibration_is_supported(self) -> Self:
        if self.calibrate != "none" and self.model not in NEURAL_MODELS:
            raise ValueError(f"--model {self.model} is not a neural network, so it cannot be calibrated")
        if self.pretrained and self.model != "routine":
            raise ValueError(f"--pretrained works only with --model routine; {self.model} is tied to its city's places")
        if self.calibrate != "none" and not self.fine_tune:
            raise ValueError("--calibrate weights the training targets, so it needs --fine-tune")
        return self


def _parse_grid(grid: Any) -> Any:
    if isinstance(grid, str | list | tuple):
        items = [str(item).partition("=") for item in ([grid] if isinstance(grid, str) else grid)]
        grid = {name: ",".join(text for other, _, text in items if other == name) for name, _, _ in items}
    if not isinstance(grid, Mapping):
        return grid
    return {
        str(name).strip().replace("-", "_"): split_comma_list(values) if isinstance(values, str) else values
        for name, values in grid.items()
    }


class SweepSettings(TrainSettings):
    vary: Converted[
        Annotated[dict[str, tuple[Any, ...]], BeforeValidator(_parse_grid)], Iterable[str] | Mapping[str, Any]
    ] = option({}, "A setting and its values, such as learning_rate=0.001,0.004. Repeat it for a grid.")
    seeds: int = option(3, "Number of consecutive seeds for each combination.", ge=1, le=100)

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if not self.vary or not all(self.vary.values()):
            raise ValueError("--vary needs a setting with its values, as NAME=VALUE,VALUE")
        if not self.fine_tune:
            raise ValueError("A sweep compares training settings, so it needs --fine-tune")
        if self.calibrate == "consistency":
            raise ValueError(
                "--calibrate consistency weights the validation targets, so its losses are not comparable. Sweep "
                "without it, and then calibrate the best settings"
            )
        return self


class CompareSettings(Settings):
    run: str | None = option(None, "A run's id, as `trajcal compare` lists them. By default, the last one trained.")
    only: NameList = option((), "Compare only these methods, each given by its name or the id of one of its runs.")


class PredictSettings(TransferSettings):
    days: int | None = option(None, "Forecast this many whole days. By default, only the next slot.", ge=1, le=31)
    run: str | None = option(None, "Id of the run that ranks moves in the next slot. By default, the last one trained.")
    sequences: bool = option(True, "In a study of visits, select a day's places jointly rather than per slot.")
    seed: int = option(0, "Random seed. Results are reproducible on the same CPU.", ge=0, lt=2**31)
    device: Device = option("auto", "Compute device. Auto selects a GPU if one is available.")

    @model_validator(mode="after")
    def _check_run_excludes_days(self) -> Self:
        if self.days and self.run:
            raise ValueError(f"--run forecasts only the next slot, so it cannot be combined with --days {self.days}")
        return self
