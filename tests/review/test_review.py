from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trajcal
from trajcal import InputError
from trajcal.review.agreement import bootstrap_kappa, compute_fleiss_kappa

# The worked example of Wikipedia's article on Fleiss' kappa: 14 raters, 10 subjects, 5 categories, kappa 0.210.
PUBLISHED_RATINGS = np.array(
    [
        [0, 0, 0, 0, 14],
        [0, 2, 6, 4, 2],
        [0, 0, 3, 5, 6],
        [0, 3, 9, 2, 0],
        [2, 2, 8, 1, 1],
        [7, 7, 0, 0, 0],
        [3, 2, 6, 3, 0],
        [2, 5, 3, 2, 2],
        [6, 5, 2, 1, 0],
        [0, 2, 2, 3, 7],
    ]
)


def test_kappa_of_a_published_example_ignores_unfinished_items():
    result = bootstrap_kappa(np.vstack([PUBLISHED_RATINGS, [0, 1, 0, 0, 0], [0] * 5]))
    assert (round(result["kappa"], 3), result["items"]) == (0.210, 10)
    assert 0 < result["low"] < 0.21 < result["high"] < 0.5


def test_kappa_with_uneven_raters_and_where_it_is_undefined():
    # Observed agreement is (1 + 1/3) / 2. The category shares are 2/3 and 1/3, so expected agreement is 5/9.
    assert compute_fleiss_kappa(np.array([[2, 0], [1, 2]])) == pytest.approx(0.25)
    assert bootstrap_kappa(np.array([[2, 0], [3, 0]]))["kappa"] is None
    assert bootstrap_kappa(np.array([[1, 0]]))["kappa"] is None


def test_a_round_is_seeded_and_begins_unrated(study):
    items = trajcal.create_round(study, size=4).read_table("items").to_pandas()
    assert items.groupby("group")["score"].min()["high"] > 0.7 > 0.3 > items.groupby("group")["score"].max()["low"]
    assert trajcal.review_results(study)["ratings"] == 0
    assert set(trajcal.create_round(study, size=4, seed=1).read_table("items")["user"].to_pylist()) != set(
        items["user"]
    )
    with pytest.raises(InputError, match="group 'low'"):
        trajcal.create_round(study, low=0)


def test_skip_undo_and_resume(study):
    trajcal.create_round(study, groups="selection", size=2)
    desk = trajcal.review_desk(study, "Reviewer  One")
    desk.rate(skipped := desk.next_item(), None)
    desk.rate(second := desk.next_item(), 2)
    desk.undo()
    resumed, seen = trajcal.review_desk(study, "reviewer one"), []
    while (item := resumed.next_item()) is not None:
        seen.append(item)
        resumed.rate(item, 1)
    assert (seen[0], seen[-1], resumed.get_progress()) == (second, skipped, (4, 4))
    with pytest.raises(InputError, match="0, 1 or 2"):
        resumed.rate(0, 3)


def test_concurrent_reviewers_lose_no_ratings(study):
    group = trajcal.create_round(study, size=6).read_table("items")["group"].to_pylist()

    def submit_ratings(name):
        desk, order = trajcal.review_desk(study.path, f"=reviewer {name}"), []
        while (item := desk.next_item()) is not None:
            desk.rate(item, 2 * (group[item] == "high"))
            order.append(item)
        return tuple(order)

    with ThreadPoolExecutor(5) as pool:
        assert len(set(pool.map(submit_ratings, range(5)))) == 5
    results = trajcal.review_results(study)
    assert (results["ratings"], results["agreement"]["kappa"]) == (5 * len(group), 1)
    assert [(g["group"], g["ratio_0"], g["average"]) for g in results["groups"]] == [("high", 0, 2), ("low", 1, 0)]
    assert results["correlation_with_score"] > 0.8
    assert len(trajcal.table(study, "ratings", individual=True)) == results["ratings"]
