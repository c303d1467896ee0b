"""Blind review rounds: sampling users, recording ratings, and reporting them as in the paper's Tables 2 and 5."""

import datetime as dt
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError
from trajcal.base.files import hash_json
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.exports import FrameIterator
from trajcal.pipeline.api import StudyLike, expose_with_options
from trajcal.pipeline.command import OutputLine, as_study
from trajcal.quality.steps import SCORES, SELECTION, ScoresSummary, SelectionSummary
from trajcal.review.agreement import KappaEstimate, bootstrap_kappa
from trajcal.review.settings import ReviewSettings, RoundSettings
from trajcal.review.steps import ROUND, RoundSummary
from trajcal.study import Artifact, Study
from trajcal.study.ledger import open_ledger

RUBRIC = (
    "Disorganised: home and work can only roughly be identified.",
    "Regular to some extent, though parts are hard to understand.",
    "Almost all of it is reasonable.",
)
_MAX_NAME_LENGTH = 80


class GroupRatings(TypedDict):
    group: str
    ratings: int
    ratio_0: float  # this and the next two: the share of each rating
    ratio_1: float
    ratio_2: float
    average: float


class ReviewResults(TypedDict):
    round: str
    reviewers: int
    ratings: int
    groups: list[GroupRatings]
    agreement: KappaEstimate
    correlation_with_score: float | None  # Spearman's, over items; None if the ratings or the scores are constant


@expose_with_options(ReviewSettings)
def create_round(study: Study, settings: ReviewSettings) -> Artifact[RoundSummary]:
    """Sample two groups of users for reviewers to rate. The same settings and scores give the same round.

    Args:
        study: Study to sample from.
        settings: The options, passed as keywords.
    """
    source: Artifact[ScoresSummary] | Artifact[SelectionSummary]
    if settings.groups == "selection":
        source = SELECTION.get_or_build(study)
        scores = SCORES.get_current(study)
        users = source.read_frame("users")
        groups = {"selected": users[users["selected"]], "all": users}
        split_name = "test"
    else:
        source = scores = SCORES.get_or_build(study)
        users = source.read_frame("users")
        groups = {"high": users[users["score"] > settings.high], "low": users[users["score"] < settings.low]}
        split_name = "train"

    def write_round(directory: Path) -> RoundSummary:
        items = _sample_items(groups, settings.size, np.random.default_rng(settings.seed))
        user_scores = scores.read_frame("users").set_index("user")["score"] if scores else pd.Series(dtype=float)
        items.assign(score=items["user"].map(user_scores)).to_parquet(directory / "items.parquet")
        return {
            "groups": items["group"].value_counts().to_dict(),
            "days": source.load_parent("split").summary[split_name],
        }

    identity = [settings.to_json_dict(), source.id]
    return ROUND.select_artifact(
        study, ROUND.build_artifact(study, write_round, parents={}, settings=settings.to_json_dict(), identity=identity)
    )


def format_round_result(review_round: Artifact[RoundSummary]) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal review create` prints.

    Args:
        review_round: Result of `create_round`.
    """
    yield "Id for --round", review_round.id
    for name, user_count in review_round.summary["groups"].items():
        yield f"Users in group '{name}'", user_count
    yield "Days shown", len(review_round.summary["days"])
    yield "Reviewers rate the round on the Review page of `trajcal app`."


def _sample_items(groups: dict[str, pd.DataFrame], size: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sample up to `size` distinct users per group, shuffled so that an item's index does not reveal its group."""
    group_by_user: dict[int, str] = {}
    for name, members in groups.items():
        available = members["user"][~members["user"].isin(list(group_by_user))]
        if available.empty:
            raise InputError(
                f"No user is left for the group '{name}'. Adjust --low and --high, or reduce --size {size}."
            )
        group_by_user |= dict.fromkeys(rng.choice(available, min(size, len(available)), replace=False), name)
    items = pd.DataFrame(group_by_user.items(), columns=["user", "group"])
    return items.sample(frac=1, random_state=rng, ignore_index=True)


def find_round(study: Study, round_id: str | None) -> Artifact[RoundSummary]:
    """Look up a review round, and raise `InputError` if there is none.

    Args:
        study: Study to search.
        round_id: Id of the round, or None for the last one drawn.
    """
    if round_id and round_id.startswith("round-"):
        return study.load_artifact(round_id)
    if not round_id and (latest := ROUND.get_selected(study)):
        return latest
    raise InputError("The study has no such review round. Draw one with `trajcal review create`.")


def read_ratings(study: Study, review_round: Artifact[RoundSummary]) -> pd.DataFrame:
    """Read a round's ratings as rows (reviewer, item, rating, time, user, group, score). Skips are omitted.

    Args:
        study: Study that holds `review_round`.
        review_round: Result of `create_round`.
    """
    query = "SELECT reviewer, item, rating, time FROM ratings WHERE round = ? AND rating IS NOT NULL ORDER BY rowid"
    with open_ledger(study) as database:
        rows = [tuple(row) for row in database.execute(query, (review_round.id,))]
    ratings = pd.DataFrame(rows, columns=["reviewer", "item", "rating", "time"]).astype({"item": int, "rating": int})
    ratings["time"] = pd.to_datetime(ratings["time"], utc=True, format="ISO8601")
    return ratings.join(review_round.read_frame("items"), on="item")


def export_ratings(study: Study, review_round: Artifact[RoundSummary]) -> FrameIterator:
    """Export a round's ratings with each item's user id, group and score.

    Args:
        study: Study that holds `review_round`.
        review_round: Result of `create_round`.
    """
    ratings = read_ratings(study, review_round).merge(RECORDS.get_or_build(study).read_frame("users"))
    yield ratings[["user_id", "group", "score", "reviewer", "rating", "time"]]


@expose_with_options(RoundSettings)
def review_results(study: Study, settings: RoundSettings) -> ReviewResults:
    """Summarise the ratings of a round.

    Args:
        study: Study with a review round.
        settings: The options, passed as keywords.

    Returns:
        Each group's shares of the ratings 0, 1 and 2 and its mean rating, Fleiss' kappa, and the rank correlation of
        ratings with scores.
    """
    review_round = find_round(study, settings.round)
    ratings = read_ratings(study, review_round)
    counts = np.zeros((len(review_round.read_table("items")), len(RUBRIC)), int)
    np.add.at(counts, (ratings["item"], ratings["rating"]), 1)
    groups = [_summarize_group(str(name), rows) for name, rows in ratings.groupby("group")["rating"]]
    ranks = ratings.groupby("item")[["rating", "score"]].mean().dropna().rank()
    has_variance = (ranks.nunique() > 1).all()
    return {
        "round": review_round.id,
        "reviewers": ratings["reviewer"].nunique(),
        "ratings": len(ratings),
        "groups": groups,
        "agreement": bootstrap_kappa(counts),
        "correlation_with_score": np.round(ranks["rating"].corr(ranks["score"]), 3) if has_variance else None,
    }


def _summarize_group(name: str, ratings: pd.Series) -> GroupRatings:
    shares = [np.round(ratings.eq(rating).mean(), 3) for rating in range(len(RUBRIC))]
    return {
        "group": name,
        "ratings": len(ratings),
        "ratio_0": shares[0],
        "ratio_1": shares[1],
        "ratio_2": shares[2],
        "average": np.round(ratings.mean(), 3),
    }


def format_ratings_result(results: ReviewResults) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal review results` prints.

    Args:
        results: Result of `review_results`.
    """
    if not results["ratings"]:
        yield "The round has no ratings yet."
        return
    yield "Reviewers", results["reviewers"]
    yield "Ratings", results["ratings"]
    agreement = results["agreement"]
    if agreement["kappa"] is None:
        yield "Fleiss' kappa", "undefined"
    else:
        interval = f"95% interval {agreement['low']:.2f} to {agreement['high']:.2f}"
        yield "Fleiss' kappa", f"{agreement['kappa']:.2f} ({interval})"
    correlation = results["correlation_with_score"]
    yield "Rank correlation with scores", "undefined" if correlation is None else f"{correlation:.2f}"
    yield ""
    yield "Group", "Ratings", "Rated 0", "Rated 1", "Rated 2", "Mean rating"
    for group in results["groups"]:
        shares = (f"{share:.0%}" for share in (group["ratio_0"], group["ratio_1"], group["ratio_2"]))
        yield group["group"], group["ratings"], *shares, f"{group['average']:.2f}"


@dataclass(frozen=True)
class ReviewDesk:
    """One reviewer's access to a round. It exposes no score, group or other reviewer's rating."""

    study: Study
    round: Artifact[RoundSummary]
    reviewer: str

    def _shuffle_items(self) -> list[int]:
        rng = np.random.default_rng(int(hash_json([self.round.id, self.reviewer]), 16))
        return rng.permutation(len(self.round.read_table("items"))).tolist()

    def _read_own_ratings(self) -> dict[int, int | None]:
        with open_ledger(self.study) as database:
            query = "SELECT item, rating FROM ratings WHERE round = ? AND reviewer = ? ORDER BY rowid"
            return dict(database.execute(query, (self.round.id, self.reviewer)).fetchall())

    def next_item(self) -> int | None:
        """Return the next unseen item, then the skipped items in the order of skipping; None when all are rated."""
        ratings = self._read_own_ratings()
        unseen = [item for item in self._shuffle_items() if item not in ratings]
        return next(iter(unseen + [item for item, rating in ratings.items() if rating is None]), None)

    def user(self, item: int) -> int:
        """Return the user index of an item.

        Args:
            item: Item index, as returned by `next_item`.
        """
        return self.round.read_table("items")["user"][item].as_py()

    def get_progress(self) -> tuple[int, int]:
        """Return the number of items that this reviewer has rated, and the number of items in the round."""
        return sum(rating is not None for rating in self._read_own_ratings().values()), len(self._shuffle_items())

    def rate(self, item: int, rating: int | None) -> None:
        """Store a rating immediately, replacing any earlier rating of the item by this reviewer.

        Args:
            item: Item index, as returned by `next_item`.
            rating: 0, 1 or 2. None skips the item until the others are rated.
        """
        if rating not in (0, 1, 2, None) or item not in self._shuffle_items():
            raise InputError(
                f"`rating` must be 0, 1 or 2, for an item of this round; got rating={rating!r}, item={item!r}."
            )
        now = dt.datetime.now(dt.UTC).isoformat()
        with open_ledger(self.study) as database:
            database.execute(
                "REPLACE INTO ratings VALUES (?, ?, ?, ?, ?)", (self.round.id, self.reviewer, item, rating, now)
            )

    def undo(self) -> None:
        """Delete this reviewer's latest rating or skip."""
        with open_ledger(self.study) as database:
            latest_row_query = "SELECT max(rowid) FROM ratings WHERE round = ? AND reviewer = ?"
            database.execute(f"DELETE FROM ratings WHERE rowid = ({latest_row_query})", (self.round.id, self.reviewer))


def review_desk(study: StudyLike, reviewer: str, round: str | None = None) -> ReviewDesk:
    """Open a review round for one reviewer.

    Args:
        study: A study or its path.
        reviewer: The reviewer's name. Case and spacing are ignored.
        round: Id of the round. By default, the last one drawn.
    """
    name = " ".join(reviewer.split()).casefold()
    if not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise InputError(f"The reviewer's name must have 1 to {_MAX_NAME_LENGTH} characters; got {len(name)}.")
    return ReviewDesk(as_study(study), find_round(as_study(study), round), name)
