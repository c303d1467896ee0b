"""The `compare` command: the paper's Table 3 for a study, with confidence intervals, paired tests and verdicts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.prediction.confidence_intervals import estimate_difference, estimate_ratio
from trajcal.prediction.evaluation import METRICS, VIEW_PREFIXES, get_metric_scale
from trajcal.prediction.settings import CompareSettings, TrainSettings
from trajcal.prediction.steps import RUN, RunSummary
from trajcal.prediction.steps.labels import get_run_label
from trajcal.prediction.verdicts import format_calibration_verdict, format_pair_verdict
from trajcal.quality.settings import ScoreSettings
from trajcal.quality.steps import ScoresSummary
from trajcal.study import Artifact, Study

_SETTINGS_OMITTED_FROM_NAMES = {
    "model",
    "calibrate",
    "scorer",
    "seed",
    "device",
    "strict",
    "code",
    "name",
    "notes",
    "hyperparameters",
    "pretrained",
    "fine_tune",
    "weights",
}
_MAX_NAME_LENGTH = 32  # longer method names are abbreviated in tables
_DIFFERENCE_COLUMNS = ["method", "baseline", "view", "seeds", "top1_points", "low", "high", "relative_pct", "outcome"]
VALIDATION_TOP1_COLUMNS = {"all": "valid_top1", "moves": "valid_moves_top1"}  # by view
VIEW_TITLES = {"all": "All steps", "moves": "Moves only", "trusted": "Trusted moves"}


@dataclass(frozen=True)
class Comparison:
    """Metrics of the runs that share a set of test targets. Runs that differ only in their seed form one method.

    Attributes:
        table: Metrics and 95% intervals, with one row per method and view.
        effects: The rows of `differences` that compare a calibrated method with its uncalibrated form.
        methods: Each method's runs, in order of seed.
        other_run_count: Number of runs that are excluded because they have other test targets.
        differences: Paired differences in Top@1, with one row per ordered pair of methods and view.
    """

    table: pd.DataFrame
    effects: pd.DataFrame
    methods: dict[str, list[Artifact[RunSummary]]]
    other_run_count: int
    differences: pd.DataFrame

    @property
    def views(self) -> list[str]:
        """The subsets of targets that the runs have, out of `all`, `moves` and `trusted`."""
        return list(self.table["view"].unique())

    @property
    def verdicts(self) -> list[str]:
        """One sentence per calibrated method on the effect of calibration."""
        return [
            format_calibration_verdict(effects, [run.summary.get("strength") for run in self.methods[str(method)]])
            for method, effects in self.effects.groupby("method")
        ]

    def rank_methods(self, view: str) -> list[str]:
        """Return the method names by decreasing Top@1.

        Args:
            view: Subset of targets: `all`, `moves` or `trusted`.
        """
        rows = self.table[self.table["view"] == view]
        return rows.sort_values("top1", ascending=False, kind="stable")["method"].tolist()

    def versus(self, method: str, baseline: str, view: str = "moves") -> str:
        """Describe the paired test of two methods in one sentence.

        Args:
            method: A key of `methods`.
            baseline: The key of `methods` to compare it with.
            view: Subset of targets: `all`, `moves` or `trusted`.
        """
        rows = self.differences.query("method == @method and baseline == @baseline and view == @view")
        if rows.empty:
            raise InputError(
                f"Cannot compare {method!r} with {baseline!r} on view {view!r}. "
                f"Name two of {', '.join(self.methods)}, and a view that has targets."
            )
        return format_pair_verdict(rows.iloc[0])

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "table": self.table.to_dict("records"),
            "calibration": self.effects.to_dict("records"),
            "differences": self.differences.to_dict("records"),
            "verdicts": self.verdicts,
            "runs": {method: [run.id for run in runs] for method, runs in self.methods.items()},
            "runs_on_other_targets": self.other_run_count,
        }


class ValidationScores(TypedDict):
    valid_loss: float | None
    valid_top1: float | None
    valid_moves_top1: float | None


class _MethodRuns(NamedTuple):
    name: str
    runs: list[Artifact[RunSummary]]  # one per seed, in order of seed
    user_sums: list[pd.DataFrame]  # each run's sums per user
    validation: pd.DataFrame  # each run's `ValidationScores`

    @property
    def seeds(self) -> list[int | None]:
        return [run.settings.get("seed") for run in self.runs]

    @property
    def is_replicated(self) -> bool:
        """Whether the model and its scorer are each either deterministic or trained with at least two seeds."""
        scorer_seeds = {scores.settings.get("seed") for scores in map(get_calibration_scores, self.runs) if scores}
        return all(len(seeds) != 1 for seeds in (set(self.seeds) - {None}, scorer_seeds - {None}))

    def has_view(self, view: str) -> bool:
        """Test whether the runs store the columns of a view.

        Args:
            view: Subset of targets: `all`, `moves` or `trusted`.
        """
        return f"{VIEW_PREFIXES[view]}targets" in self.user_sums[0]

    def get_target_counts(self, view: str) -> np.ndarray:
        """Return the number of targets [user].

        Args:
            view: Subset of targets: `all`, `moves` or `trusted`.
        """
        return self.user_sums[0][f"{VIEW_PREFIXES[view]}targets"].to_numpy()

    def stack_metric_sums(self, view: str, metric: str) -> np.ndarray:
        """Return the sums of a metric [seed, user], with Top@k scaled to percent.

        Args:
            view: Subset of targets: `all`, `moves` or `trusted`.
            metric: One of `METRICS`.
        """
        return get_metric_scale(metric) * np.stack(
            [users[VIEW_PREFIXES[view] + metric].to_numpy(float) for users in self.user_sums]
        )


@expose_with_options(CompareSettings)
def compare(study: Study, settings: CompareSettings) -> Comparison:
    """Compare all runs that share their test targets with one run.

    Args:
        study: Study with at least one run.
        settings: The options, passed as keywords.
    """
    test_set = find_run(study, settings.run).summary["test_set"]
    runs = RUN.list_artifacts(study)
    comparable_runs = [run for run in runs if run.summary["test_set"] == test_set]
    latest_revision = max(run.revision for run in comparable_runs)
    by_seed: dict[str, dict[int, Artifact[RunSummary]]] = defaultdict(dict)
    for run in comparable_runs:
        # The latest run of each seed is used.
        by_seed[format_method_name(run, latest_revision=latest_revision)][run.settings.get("seed", 0)] = run
    runs_by_method = {name: [seeds[seed] for seed in sorted(seeds)] for name, seeds in sorted(by_seed.items())}
    labels = _label_methods(study, runs_by_method)
    keys = {name: {name, labels[name], *(run.id for run in seeds)} for name, seeds in runs_by_method.items()}
    if unknown := set(settings.only).difference(*keys.values()):
        raise InputError(f"--only {min(unknown)!r} is not a method or a run on these test targets.")
    methods = [
        _MethodRuns(
            labels[name],
            seeds,
            [run.read_frame("users") for run in seeds],
            pd.DataFrame(map(read_validation_scores, seeds), dtype=float),
        )
        for name, seeds in runs_by_method.items()
        if not settings.only or keys[name].intersection(settings.only)
    ]
    table = pd.DataFrame(
        _estimate_metrics(method, view) for method in methods for view in VIEW_PREFIXES if method.has_view(view)
    )
    pairs = [
        _compare_methods(method, baseline, view)
        for method, baseline in permutations(methods, 2)
        for view in VIEW_PREFIXES
        if method.has_view(view) and baseline.has_view(view) and method.get_target_counts(view).any()
    ]
    differences = pd.DataFrame(pairs, columns=_DIFFERENCE_COLUMNS)
    uncalibrated_names = {
        method.name: labels.get(format_method_name(method.runs[0], calibrated=False, latest_revision=latest_revision))
        for method in methods
    }
    is_effect = differences["method"].map(uncalibrated_names) == differences["baseline"]
    effects = differences[is_effect].reset_index(drop=True)
    by_name = {method.name: method.runs for method in methods}
    return Comparison(table, effects, by_name, len(runs) - len(comparable_runs), differences)


def _label_methods(study: Study, methods: Mapping[str, Sequence[Artifact[RunSummary]]]) -> dict[str, str]:
    """Map each method to the name of its first named run, if any. A name that several share gets the method added."""
    labels = {
        method: next(filter(None, (get_run_label(study, run.id)["name"] for run in runs)), method)
        for method, runs in methods.items()
    }
    counts = Counter(labels.values())
    return {
        method: label if counts[label] == 1 or label == method else f"{label}: {method}"
        for method, label in labels.items()
    }


def read_validation_scores(run: Artifact[RunSummary]) -> ValidationScores:
    """Read the validation loss, and Top@1 in percent, of the round whose weights a run kept.

    They are None for a model without rounds, and after calibration by consistency, which weights the targets.

    Args:
        run: A trained run.
    """
    best_round: Any = {}
    if "rounds" in run.summary and not run.summary.get("strength"):
        best_round = run.read_frame("curve").sort_values("valid_loss").to_dict("records")[0]
    return {
        "valid_loss": best_round.get("valid_loss"),
        "valid_top1": best_round.get("valid_top1"),
        "valid_moves_top1": best_round.get("valid_moves_top1"),
    }


def find_run(study: Study, run_id: str | None) -> Artifact[RunSummary]:
    """Look up a run, and raise `InputError` if there is none.

    Args:
        study: Study to search.
        run_id: Id of the run, or None for the last one trained.
    """
    if run_id is not None and not run_id.startswith("run-"):
        raise InputError(f"--run {run_id!r} is not a run's id. `trajcal compare` lists the ids.")
    if run := study.load_artifact(run_id) if run_id else RUN.get_selected(study):
        return run
    raise InputError("The study has no runs yet. Train a model with `trajcal train`.")


def get_calibration_scores(run: Artifact[RunSummary]) -> Artifact[ScoresSummary] | None:
    """Return the quality scores that calibrated a run, or None if it is uncalibrated.

    Args:
        run: A trained run.
    """
    return next((run.load_parent(role) for role in run.parents if role.startswith("scores")), None)


def format_method_name(run: Artifact[RunSummary], *, calibrated: bool = True, latest_revision: int = 0) -> str:
    """Name a run by its model, calibration and non-default settings. The seeds of one method share a name.

    Args:
        run: A trained run.
        calibrated: If false, return the name of the run's uncalibrated form.
        latest_revision: A run of a lower step revision is labelled "earlier release".
    """
    scores = get_calibration_scores(run) if calibrated else None
    qualifiers = [f"code {run.settings['code'][:4]}"] if "code" in run.settings else []
    if scores:
        qualifiers += [f"scorer {setting}" for setting in _list_non_default_settings(scores.settings, ScoreSettings)]
    if run.revision < latest_revision:
        qualifiers.append("earlier release")
    return format_settings_name(run.settings | ({} if scores else {"calibrate": "none", "normalise": True}), qualifiers)


def format_settings_name(values: Mapping[str, Any], extra_qualifiers: Sequence[str] = ()) -> str:
    """Name a method by its model, its calibration and the other training options that are not at their default.

    Args:
        values: Training options by name, including `model` and `calibrate`.
        extra_qualifiers: Further entries for the list in brackets.
    """
    name = values["model"] if values["calibrate"] == "none" else f"{values['model']} + {values['calibrate']}"
    hyperparameters = [f"{key} {value}" for key, value in values.get("hyperparameters", {}).items()]
    qualifiers = [*hyperparameters, *_list_non_default_settings(values, TrainSettings), *extra_qualifiers]
    if values.get("pretrained"):
        qualifiers.append(f"pretrained {Path(values['pretrained']).name} {values.get('weights', '')[:4]}".rstrip())
    if not values.get("fine_tune", True):
        qualifiers.append("not fine-tuned")
    return f"{name} ({', '.join(qualifiers)})" if qualifiers else name


def abbreviate_method_names(names: Iterable[str]) -> list[str]:
    """Shorten long names for a narrow column, by replacing the qualifiers that all of a model's methods share with "…".

    Args:
        names: Results of `format_method_name`, or users' names. They may repeat.
    """
    parsed = [(name, *name.removesuffix(")").partition(" (")[::2]) for name in names]
    qualifier_sets: dict[str, dict[str, set[str]]] = defaultdict(dict)  # by model and name
    for name, title, qualifiers in parsed:
        qualifier_sets[title.partition(" + ")[0]][name] = set(qualifiers.split(", "))
    abbreviations = []
    for name, title, qualifiers in parsed:
        siblings = qualifier_sets[title.partition(" + ")[0]].values()
        shared = set.intersection(*siblings) - {""} if len(siblings) > 1 and len(name) > _MAX_NAME_LENGTH else set()
        distinct = [qualifier for qualifier in qualifiers.split(", ") if qualifier not in shared]
        abbreviations.append(f"{title} ({', '.join([*distinct, '…'])})" if shared else name)
    return abbreviations


def _list_non_default_settings(
    stored: Mapping[str, Any], settings_class: type[TrainSettings | ScoreSettings]
) -> list[str]:
    return [
        f"{name} {value}"
        for name, value in stored.items()
        if name not in _SETTINGS_OMITTED_FROM_NAMES and value != settings_class.model_fields[name].default
    ]


def _estimate_metrics(method: _MethodRuns, view: str) -> dict[str, Any]:
    targets = method.get_target_counts(view)
    row: dict[str, Any] = {"method": method.name, "view": view, "seeds": len(method.runs)}
    row |= {"users": np.count_nonzero(targets), "targets": int(targets.sum())}
    for metric in METRICS:
        upper_bound = np.inf if metric == "error_km" else get_metric_scale(metric)
        estimate = np.clip(estimate_ratio(method.stack_metric_sums(view, metric), targets), 0, upper_bound)
        row |= dict(zip((metric, f"{metric}_low", f"{metric}_high"), estimate, strict=True))
    row["training_s"] = np.mean([run.summary.get("training_s", 0.0) for run in method.runs])
    validation = method.validation.mean(skipna=False)
    row["valid_loss"] = validation["valid_loss"]
    row["valid_top1"] = validation.get(VALIDATION_TOP1_COLUMNS.get(view), np.nan)
    return row | {"rejected_seeds": sum(run.summary.get("strength") == 0 for run in method.runs)}


def _compare_methods(method: _MethodRuns, baseline: _MethodRuns, view: str) -> dict[str, Any]:
    hits = method.stack_metric_sums(view, "top1")
    baseline_hits = baseline.stack_metric_sums(view, "top1")
    points, low, high = estimate_difference(
        hits, baseline_hits, method.get_target_counts(view), same_seeds=method.seeds == baseline.seeds
    )
    baseline_top1 = estimate_ratio(baseline_hits, method.get_target_counts(view)).value
    if not (method.is_replicated and baseline.is_replicated):
        low = high = np.nan
        outcome = "needs more seeds"
    else:
        outcome = "better" if low > 0 else "worse" if high < 0 else "no detectable difference"
    return {
        "method": method.name,
        "baseline": baseline.name,
        "view": view,
        "seeds": len(method.runs),
        "top1_points": points,
        "low": max(low, -100.0),
        "high": min(high, 100.0),
        "relative_pct": 100 * points / baseline_top1 if baseline_top1 else np.nan,
        "outcome": outcome,
    }


def format_leaderboard(comparison: Comparison, view: str) -> pd.DataFrame:
    """Format one view of a comparison by decreasing Top@1, with fixed decimals in each column.

    Args:
        comparison: Result of `compare`.
        view: Subset of targets: `all`, `moves` or `trusted`.
    """
    rows = comparison.table[comparison.table["view"] == view].sort_values("top1", ascending=False, kind="stable")
    table = pd.DataFrame({"Method": rows["method"]})
    for k in (1, 5, 10):
        estimates = zip(rows[f"top{k}"], rows[f"top{k}_low"], rows[f"top{k}_high"], strict=True)
        table[f"Top@{k} %"] = [
            "–" if np.isnan(value) else f"{value:.1f} ({low:.1f}–{high:.1f})" for value, low, high in estimates
        ]
    table["MRR"] = _format_decimals(rows["mrr"], 3)
    if rows["error_km"].notna().any():
        table["Error km"] = _format_decimals(rows["error_km"], 2)
    table["Seeds"] = rows["seeds"]
    if (rows["rejected_seeds"] > 0).any():
        table["Seeds"] = [
            f"{count} ({count - rejected} calibrated)" if rejected else str(count)
            for count, rejected in zip(rows["seeds"], rows["rejected_seeds"], strict=True)
        ]
    table["Training s"] = _format_decimals(rows["training_s"], 1)
    if rows["valid_top1"].notna().any():
        table["Valid. Top@1 %"] = _format_decimals(rows["valid_top1"], 1)
    return table


def _format_decimals(values: pd.Series, decimals: int) -> list[str]:
    return ["–" if np.isnan(value) else f"{value:.{decimals}f}" for value in values]


def format_comparison(comparison: Comparison) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal compare` prints.

    Args:
        comparison: Result of `compare`.
    """
    for view in comparison.views:
        first_row = comparison.table[comparison.table["view"] == view].iloc[0]
        sample_size = f"{first_row['targets']:,} targets of {first_row['users']:,} users"
        yield f"{VIEW_TITLES[view]}: {sample_size} (95% intervals in brackets)"
        leaderboard = format_leaderboard(comparison, view).rename(columns={"Valid. Top@1 %": "Valid. %"})
        leaderboard["Method"] = abbreviate_method_names(leaderboard["Method"])
        yield tuple(leaderboard.columns)
        yield from leaderboard.itertuples(index=False, name=None)
        best_method, *other_methods = comparison.rank_methods(view)
        if other_methods and first_row["targets"]:
            yield comparison.versus(best_method, other_methods[0], view)
        yield ""
    yield "Method", "Seed", "Id for --run"
    for method, runs in comparison.methods.items():
        yield from ((method, str(run.settings.get("seed", "–")), run.id) for run in runs)
    if comparison.verdicts:
        yield ""
    yield from comparison.verdicts
    if comparison.other_run_count:
        yield f"Runs with other test targets, omitted: {comparison.other_run_count}. Name one with --run to see them."
