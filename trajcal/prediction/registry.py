"""Registry of the next-place models. To add a model, import its class lazily below and add it to `MODELS`."""

from typing import TYPE_CHECKING, NamedTuple

from trajcal.base.lazy_imports import bind_lazy_imports, resolve_import

if TYPE_CHECKING:
    from trajcal.prediction.baselines import (
        CityMarkovModel,
        CurrentPlaceModel,
        ModalPlaceModel,
        PeriodicMobilityModel,
        UserMarkovModel,
    )
    from trajcal.prediction.mhsa import MHSA
    from trajcal.prediction.recurrent import RNN, DeepMove, DeepTransport
    from trajcal.prediction.routine import RoutineNetwork
else:
    bind_lazy_imports(globals())


class ModelEntry(NamedTuple):
    """A lazy reference to a model class, so that pages can list the models without importing torch."""

    lazy_class: type  # a lazy import; use `load_class`
    is_neural: bool = False  # a `Network`; otherwise a `NextPlaceModel` built from `CityStatistics`
    uses_layer_config: bool = False  # whether the width, dropout and cell options apply

    def load_class(self) -> type:
        """Import and return the model class."""
        return resolve_import(self.lazy_class)


MODELS = {
    "routine": ModelEntry(RoutineNetwork, is_neural=True),
    "rnn": ModelEntry(RNN, is_neural=True, uses_layer_config=True),
    "deeptransport": ModelEntry(DeepTransport, is_neural=True, uses_layer_config=True),
    "deepmove": ModelEntry(DeepMove, is_neural=True, uses_layer_config=True),
    "mhsa": ModelEntry(MHSA, is_neural=True),
    "markov": ModelEntry(CityMarkovModel),
    "own-markov": ModelEntry(UserMarkovModel),
    "pmm": ModelEntry(PeriodicMobilityModel),
    "frequent": ModelEntry(ModalPlaceModel),
    "stay": ModelEntry(CurrentPlaceModel),
}
NEURAL_MODELS = tuple(name for name, entry in MODELS.items() if entry.is_neural)
