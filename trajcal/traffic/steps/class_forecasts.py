"""The class forecast step, and access to its stored predictions, scores, rules and explanations."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.clock import DAY_US, to_datetime_index, to_wall_time
from trajcal.base.errors import InputError
from trajcal.mln.syntax import MAX_ATOMS
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study
from trajcal.study.tables import write_table
from trajcal.traffic import forecasters
from trajcal.traffic.classes import TrafficDataset
from trajcal.traffic.evidence import TrafficEvidence
from trajcal.traffic.explanation import (
    ClassExplanation,
    build_weights_table,
    compute_observed_rates,
    describe_weights,
    explain_prediction,
)
from trajcal.traffic.forecasters import FittedClassifier
from trajcal.traffic.formatting import format_class_labels, format_minutes, format_with_interval, get_class_names
from trajcal.traffic.metrics import CLASS_METRICS, ClassScorer, compute_confusion_matrix
from trajcal.traffic.rules import TrafficRules, get_builtin_rules
from trajcal.traffic.settings import ForecastSettings
from trajcal.traffic.steps import CLASSES, COUNTS, FORECAST, ClassesSummary, ForecastSummary
from trajcal.traffic.steps.classes import build_classes, load_traffic_for_classes
from trajcal.traffic.steps.rule_sets import choose_rule_set_name, read_rule_set, store_rule_set
from trajcal.traffic.steps.selection import read_cell_ids, validate_selection

_MAX_RULE_BYTES = 400_000
CLASS_MODEL_NAMES = {
    "mln": "MLN",
    "paper-mln": "Paper's MLN",
    "boosted": "Boosted trees",
    "walk": "Random walk",
    "majority": "Majority",
    "random": "Random",
}
RULE_LEARNER_NAMES = {"mln": "MLN", "paper-mln": "Perceptron MLN"}  # of a model with the analyst's own rules
_MAX_EXAMPLE_STEPS = 50


@expose_with_options(ForecastSettings)
def forecast(study: Study, settings: ForecastSettings, rules_text: str | None = None) -> Artifact[ForecastSummary]:
    """Forecast each cell's class at every test step and for `horizon` steps after the end of the data.

    Args:
        study: Study with counts.
        settings: The options, passed as keywords.
        rules_text: MLN rules, one per line. Ignored if `settings.rules` names a file.
    """
    text = _read_rules(settings.rules) if settings.rules else rules_text
    name = settings.rule_set
    if text is None and name:
        text = read_rule_set(study, name)
    if text is not None and not settings.model.endswith("mln"):
        raise InputError(f"The model {settings.model} takes no rules. Choose --model mln or paper-mln.")
    if text is not None and (name or text != _get_default_rules(settings)):
        name = name or choose_rule_set_name(study, text, settings.rules.stem[:50] if settings.rules else "custom")
        store_rule_set(study, name, text)
    return _build_forecast(study, settings.model_copy(update={"rule_set": name}), text)


def _build_forecast(study: Study, settings: ForecastSettings, rules_text: str | None) -> Artifact[ForecastSummary]:
    text = _get_default_rules(settings) if rules_text is None else rules_text
    validate_selection(COUNTS.get_or_build(study), settings)
    classes = build_classes(study, settings)

    def write(directory: Path) -> ForecastSummary:
        traffic = load_traffic_for_classes(classes, future_row_count=settings.horizon)
        if settings.model in forecasters.BASELINE_MODELS:
            fitted = forecasters.fit_baseline(settings.model, traffic, settings.horizon, settings.seed)
            return _write_forecasts(directory, fitted, traffic, settings)
        evidence = TrafficEvidence(traffic, settings.horizon)
        fitted = _fit_model(evidence, read_cell_ids(classes).tolist(), text, settings)
        summary = _write_forecasts(directory, fitted, traffic, settings)
        if fitted.rules and fitted.weights is not None:
            training_network = forecasters.build_training_network(
                fitted.rules, evidence, forecasters.sample_training_rows(evidence, settings.seed)
            )
            weights = build_weights_table(fitted.rules.program, fitted.weights)
            weights.join(compute_observed_rates(*training_network)).to_parquet(directory / "weights.parquet")
            _write_evidence(directory, evidence)
        return summary

    stored_settings = {"model": settings.model, "horizon": settings.horizon, "seed": settings.seed, "rules_text": text}
    stored_settings |= {"rule_set": settings.rule_set} if settings.rule_set else {}
    return FORECAST.select_artifact(
        study, FORECAST.build_artifact(study, write, parents={"classes": classes}, settings=stored_settings)
    )


def rebuild_forecast(study: Study, last_settings: dict[str, Any]) -> Artifact[ForecastSummary]:
    """Rebuild a forecast, and all that it was compared with, with the settings of the latest classes.

    Args:
        study: Study to update.
        last_settings: Stored settings of the previous forecast, including its rules.
    """
    class_options = CLASSES.get_last_settings(study)

    def rebuild_from_settings(stored_settings: dict[str, Any]) -> Artifact[ForecastSummary]:
        options = class_options | stored_settings
        rules_text = options.pop("rules_text", None)
        return _build_forecast(study, ForecastSettings.from_options(options), rules_text)

    previous = FORECAST.get_selected(study)
    has_classes = previous and study.has_artifact(str(previous.parents["classes"]))
    for other in list_forecasts(study, previous.load_parent("classes")) if previous and has_classes else []:
        with suppress(InputError):  # its rules may name a cell or class that no longer exists; the rule set is kept
            rebuild_from_settings(other.settings)
    return rebuild_from_settings(last_settings)


def _get_default_rules(settings: ForecastSettings) -> str | None:
    return get_builtin_rules(settings.model, len(settings.edges) + 1) if settings.model.endswith("mln") else None


def get_rule_set_name(artifact: Artifact[ForecastSummary]) -> str | None:
    """Return the name of a forecast's rule set, or None if it has no rules or its model's built-in ones.

    Args:
        artifact: Class forecast.
    """
    settings = artifact.settings
    builtin_rules = get_builtin_rules(settings["model"], len(artifact.summary["confusion"]))
    return settings.get("rule_set") or (None if settings["rules_text"] in (None, builtin_rules) else "custom")


def format_forecaster_name(artifact: Artifact[ForecastSummary]) -> str:
    """Return a forecast's display name, which includes that of its rule set, as in "MLN (stadium)".

    Args:
        artifact: Class forecast.
    """
    model, rule_set = artifact.settings["model"], get_rule_set_name(artifact)
    return f"{RULE_LEARNER_NAMES[model]} ({rule_set})" if rule_set else CLASS_MODEL_NAMES[model]


def _read_rules(path: Path) -> str:
    path = path.expanduser()
    if not path.is_file() or path.stat().st_size > _MAX_RULE_BYTES:
        raise InputError(f"--rules: {path} must be an existing file of at most {_MAX_RULE_BYTES // 1_000} kB.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"--rules: {path.name} is not UTF-8 text. Save it as UTF-8.") from None


def _fit_model(
    evidence: TrafficEvidence, ids: list[str], rules_text: str | None, settings: ForecastSettings
) -> FittedClassifier:
    if rules_text is None:
        return forecasters.fit_boosted_trees(evidence, settings.seed)
    traffic = evidence.traffic
    rules = TrafficRules(rules_text, ids, traffic.class_count)
    # Fail early if a rule exceeds the grounding limit.
    rules.build_network(evidence, forecasters.get_training_rows(evidence)[-1:])
    forecasters.validate_hard_rules(rules, evidence, settings.seed)
    if settings.model == "paper-mln":
        return forecasters.fit_paper_mln(rules, evidence, settings.seed)
    local_rules = (
        TrafficRules(rules_text, ids, traffic.class_count, collective=False) if rules.can_drop_collective else None
    )
    return forecasters.fit_mln(rules, local_rules, evidence, settings.seed)


def _write_forecasts(
    directory: Path, fitted: FittedClassifier, traffic: TrafficDataset, settings: ForecastSettings
) -> ForecastSummary:
    """Write a row per step and cell, step-major, from the first test step to the last future step."""
    rows = np.arange(traffic.first_test_row, len(traffic.values))
    predicted, probabilities = fitted.predict(rows)
    actual = traffic.classes[rows]
    walk = forecasters.fit_baseline("walk", traffic, settings.horizon).predict(rows).classes
    majority = forecasters.fit_baseline("majority", traffic, settings.horizon).predict(rows).classes

    columns = {"actual": actual, "predicted": predicted, "walk": walk}
    columns |= {f"p_{k}": probabilities[..., k] for k in range(traffic.class_count)}
    write_table(directory / "steps.parquet", pa.table({name: column.ravel() for name, column in columns.items()}))
    pd.DataFrame({"time": traffic.series.get_timestamps(traffic.future_row_count)[rows]}).to_parquet(
        directory / "times.parquet"
    )

    scores = ClassScorer(actual, traffic.class_count, traffic.day[rows])
    summary = {
        "model": settings.model,
        "horizon": settings.horizon,
        "forecasts": int((actual >= 0).sum()),
        **scores.score_predictions(predicted),
        "walk": scores.score_predictions(walk),
        "majority": scores.score_predictions(majority),
        "lead_over_walk": scores.score_difference(predicted, walk),
        "lead_over_majority": scores.score_difference(predicted, majority),
        **_summarize_fit(fitted),
        "classes": format_class_labels(traffic.edges),
        "confusion": compute_confusion_matrix(actual, predicted, traffic.class_count),
    }
    return cast(ForecastSummary, summary)


def _summarize_fit(fitted: FittedClassifier) -> dict[str, Any]:
    summary: dict[str, Any] = {"decision": fitted.decision_description} if fitted.decision_description else {}
    if fitted.log_losses:
        collective_loss, local_loss = fitted.log_losses
        summary["all_rules_kept"] = collective_loss < local_loss
        outcome = "helped, and were kept" if collective_loss < local_loss else "did not help, and were left out"
        summary["collective_rules"] = (
            f"The collective rules {outcome}: the log-loss on validation days was {collective_loss:.4f} with them and "
            f"{local_loss:.4f} without."
        )
    return summary


def _write_evidence(directory: Path, evidence: TrafficEvidence) -> None:
    """Write the evidence codes from the volume forecast, starting at the earliest row that a rule can refer to."""
    rows = slice(max(evidence.traffic.first_test_row - evidence.horizon - MAX_ATOMS, 0), None)
    probabilities = evidence.forecast_codes["Chance"][rows]
    columns = {"outlook": evidence.forecast_codes["Outlook"][rows]}
    columns |= {f"chance_{k}": probabilities[..., k] for k in range(probabilities.shape[-1])}
    write_table(directory / "evidence.parquet", pa.table({name: column.ravel() for name, column in columns.items()}))


def list_forecasts(study: Study, classes: Artifact[ClassesSummary]) -> list[Artifact[ForecastSummary]]:
    """List the forecasts of some classes, oldest first. Of forecasts with equal settings, only the latest is listed.

    Args:
        study: Study to inspect.
        classes: Stored traffic classes.
    """
    by_settings = {
        tuple(sorted(forecast.settings.items())): forecast
        for forecast in FORECAST.list_artifacts(study)
        if forecast.parents["classes"] == classes.id
    }
    return list(by_settings.values())


def label_forecasts(forecasts: list[Artifact[ForecastSummary]], horizon: int) -> dict[str, Artifact[ForecastSummary]]:
    """Map display names to the forecasts of one horizon, in the order of `CLASS_MODEL_NAMES`.

    Args:
        forecasts: Forecasts, oldest first. Later ones of the same name are numbered, as in "MLN 2".
        horizon: Forecast horizon, in time steps.
    """
    by_label: dict[str, Artifact[ForecastSummary]] = {}
    name_counts: Counter[str] = Counter()
    for candidate in sorted(forecasts, key=lambda other: list(CLASS_MODEL_NAMES).index(other.settings["model"])):
        if candidate.settings["horizon"] == horizon:
            name = format_forecaster_name(candidate)
            name_counts[name] += 1
            by_label[f"{name} {name_counts[name]}" if name_counts[name] > 1 else name] = candidate
    return by_label


@dataclass(frozen=True)
class StoredForecast:
    """Lazy reader of a stored class forecast. Arrays are [step, cell], with step 0 at the start of the test."""

    artifact: Artifact[ForecastSummary]

    @cached_property
    def classes(self) -> Artifact[ClassesSummary]:
        return self.artifact.load_parent("classes")

    @cached_property
    def cell_ids(self) -> pd.Series:
        return read_cell_ids(self.classes)

    @property
    def edges(self) -> list[float]:
        return self.classes.settings["edges"]

    @cached_property
    def times(self) -> pd.DatetimeIndex:
        return to_datetime_index(
            self.artifact.read_table("times")["time"].to_numpy(), self.artifact.metadata["timezone"]
        )

    @cached_property
    def actual(self) -> np.ndarray:
        return self._read_column("actual")

    @cached_property
    def predicted(self) -> np.ndarray:
        return self._read_column("predicted")

    @cached_property
    def walk(self) -> np.ndarray:
        return self._read_column("walk")

    def _read_column(self, column: str) -> np.ndarray:
        return self.artifact.read_table("steps", [column])[column].to_numpy().reshape(-1, len(self.cell_ids))

    @cached_property
    def scores(self) -> dict[str, float]:
        """Each metric and its difference from the random walk (prefix `lead_`), with 95% intervals."""
        summary = self.artifact.summary
        if "lead_over_walk" in summary:
            metrics = _get_metrics(summary)
            difference = summary["lead_over_walk"]
        else:  # revision 1 of the step stored no paired intervals
            day = to_wall_time(self.times.asi8, self.artifact.metadata["timezone"]) // DAY_US
            scorer = ClassScorer(self.actual, len(self.edges) + 1, day)
            metrics = scorer.score_predictions(self.predicted)
            difference = scorer.score_difference(self.predicted, self.walk)
        return metrics | {f"lead_{name}": value for name, value in difference.items()}

    def find_cases(self, actual: int, predicted: int) -> pd.DataFrame:
        """Return the `step`, `time` and `cell_id` of every case in one entry of the confusion matrix.

        Args:
            actual: True class.
            predicted: Predicted class.
        """
        step, cell = np.nonzero((self.actual == actual) & (self.predicted == predicted))
        return pd.DataFrame({"step": step, "time": self.times[step], "cell_id": self.cell_ids.to_numpy()[cell]})

    def get_probabilities(self, step: int, cell: int) -> np.ndarray:
        """Return the predicted probabilities, shape [class].

        Args:
            step: Step index from the start of the test.
            cell: Cell index.
        """
        return self._probabilities[step * len(self.cell_ids) + cell]

    @cached_property
    def _probabilities(self) -> np.ndarray:
        return self.artifact.read_frame("steps", [f"p_{k}" for k in range(len(self.edges) + 1)]).to_numpy()

    @cached_property
    def example_steps(self) -> list[int]:
        """The steps with the most correctly predicted class increases, all of which the random walk misses."""
        predicted_rises = ((self.predicted == self.actual) & (self.walk < self.actual)).sum(axis=1)
        return [
            int(step)
            for step in np.argsort(-predicted_rises, kind="stable")[:_MAX_EXAMPLE_STEPS]
            if predicted_rises[step]
        ]

    def find_example_cell(self, step: int) -> int:
        """Find the cell with the highest class among those that the model predicted correctly and the random walk did
        not.

        Args:
            step: Step index from the start of the test.
        """
        is_improvement = (self.predicted[step] == self.actual[step]) & (self.walk[step] != self.actual[step])
        return int(np.where(is_improvement, self.actual[step], -1).argmax())

    @property
    def has_custom_rules(self) -> bool:
        return get_rule_set_name(self.artifact) is not None

    @cached_property
    def rules(self) -> TrafficRules:
        collective = self.artifact.summary.get("all_rules_kept", True)
        text = self.artifact.settings["rules_text"]
        return TrafficRules(text, self.cell_ids.tolist(), len(self.edges) + 1, collective=collective)

    @cached_property
    def weights(self) -> pd.DataFrame:
        """The stored weights, with a description of each in the column `words`."""
        table = self.artifact.read_frame("weights")
        table = table.reindex(columns=table.columns.union(["cases", "observed_rate", "overall_rate"], sort=False))
        return table.assign(
            words=describe_weights(self.rules.program, table["weight"].to_numpy(), get_class_names(self.edges))
        )

    @property
    def strongest_weights(self) -> pd.DataFrame:
        """Each rule's largest weight, preferring agreement with the observed rates, and classes other than Normal."""
        weights = self.weights.assign(is_for_normal=self.weights["words"].str.endswith(" Normal next."))
        is_favored = weights["words"].str.contains("likelier|certain")
        lift = weights["observed_rate"] - weights["overall_rate"]
        weights["contradicts_rates"] = lift.where(is_favored, -lift) < -1e-9
        order = {"line": True, "contradicts_rates": True, "is_for_normal": True, "weight": False}
        return weights.sort_values(list(order), ascending=list(order.values())).drop_duplicates("line")

    @property
    def can_explain(self) -> bool:
        return self.artifact.has_table("evidence")

    def explain_step(self, step: int, cell: int) -> ClassExplanation:
        """Decompose one prediction into the contributions of the rules. Requires `can_explain`.

        Args:
            step: Step index from the start of the test.
            cell: Cell index.
        """
        row = self._evidence.traffic.first_test_row + step
        predicted_class = int(self.predicted[step, cell])
        return explain_prediction(
            self.rules, self.weights["weight"].to_numpy(), self._evidence, row, cell, predicted_class
        )

    def get_baseline_and_count(self, step: int, cell: int) -> tuple[float, float]:
        """Return the time-of-day mean and the observed count that determine a class, in the data's units.

        Args:
            step: Step index from the start of the test.
            cell: Cell index.
        """
        traffic = self._evidence.traffic
        row = traffic.first_test_row + step
        return float(self._evidence.baseline[row, cell]), float(traffic.values[row, cell])

    @cached_property
    def _evidence(self) -> TrafficEvidence:
        horizon = self.artifact.settings["horizon"]
        evidence = TrafficEvidence(load_traffic_for_classes(self.classes, future_row_count=horizon), horizon)
        if self.can_explain:
            stored = self.artifact.read_frame("evidence")
            median_codes = stored.pop("outlook").to_numpy().reshape(-1, len(self.cell_ids))
            evidence.forecast_codes["Outlook"][-len(median_codes) :] = median_codes
            evidence.forecast_codes["Chance"][-len(median_codes) :] = stored.to_numpy().reshape(*median_codes.shape, -1)
        return evidence


def build_class_scores_table(forecasts: dict[str, StoredForecast]) -> pd.DataFrame:
    """Format each forecast's scores and its paired difference from the random walk, with 95% intervals.

    Args:
        forecasts: Forecasts by display name.
    """
    rows = [
        {
            "Forecaster": name,
            "Accuracy %": format_with_interval(forecast.scores, "accuracy"),
            "Accuracy over the walk": format_with_interval(forecast.scores, "lead_accuracy", signed=True),
            "Macro-F1": format_with_interval(forecast.scores, "macro_f1"),
            "Macro-F1 over the walk": format_with_interval(forecast.scores, "lead_macro_f1", signed=True),
        }
        for name, forecast in forecasts.items()
    ]
    table = pd.DataFrame(rows)
    table.loc[table["Forecaster"] == CLASS_MODEL_NAMES["walk"], table.columns.str.endswith("over the walk")] = ""
    return table


def _get_metrics(summary: ForecastSummary) -> dict[str, float]:
    """Return the model's own metrics and their bounds."""
    return {name: cast(float, value) for name, value in summary.items() if name.startswith(CLASS_METRICS)}


def format_forecast_result(artifact: Artifact[ForecastSummary]) -> Iterator[OutputLine]:
    """Yield the command-line output of `traffic forecast`.

    Args:
        artifact: Class forecast.
    """
    summary = artifact.summary
    classes = artifact.load_parent("classes").summary
    horizon = format_minutes(summary["horizon"] * classes["step_minutes"])
    yield f"{summary['forecasts']:,} test forecasts from {classes['test_from']}, {horizon} ahead, with 95% intervals:"
    yield "Model", "Accuracy %", "Macro-F1"
    scores_by_model = {
        summary["model"]: _get_metrics(summary),
        "walk": summary["walk"],
        "majority": summary.get("majority"),
    }
    for model, scores in scores_by_model.items():
        if scores:
            name = format_forecaster_name(artifact) if model == summary["model"] else CLASS_MODEL_NAMES[model]
            yield name, *(format_with_interval(scores, metric) for metric in CLASS_METRICS)
    if summary["model"] != "walk" and (difference := summary.get("lead_over_walk")):
        yield (
            "Points over the random walk",
            *(format_with_interval(difference, metric, signed=True) for metric in CLASS_METRICS),
        )
    if artifact.settings["rules_text"]:
        yield f"Rules: {get_rule_set_name(artifact) or 'built-in'}."
    if "decision" in summary:
        yield f"The prediction is {summary['decision']}."
    if "collective_rules" in summary:
        yield summary["collective_rules"]
