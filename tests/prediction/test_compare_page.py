import trajcal
from trajcal.charts.models import assign_method_colors
from trajcal.prediction.steps.comparison import abbreviate_method_names


def test_methods_have_distinct_colors():
    assert len(set(assign_method_colors([str(number) for number in range(45)]).values())) == 45


def test_compare_page_warns_when_the_split_has_changed(open_page, study):
    trajcal.train(study, model="stay")
    app = open_page("Compare", study)
    assert not app.warning and "leads with" in app.main.markdown[0].value
    trajcal.split(study, test_from="2024-03-11")
    # The network model is fitted on the training days, so the new split also changes the cleaned records.
    assert "These runs are stale: the cleaned records changed" in app.run().warning[0].value


def test_predictions_of_a_user_name_their_seed(open_page, study):
    trajcal.train(study, model="stay")
    for seed in (0, 1):
        trajcal.train(study, rounds=1, seed=seed)
    app = open_page("Compare", study, view="Two models", one="routine (rounds 1)", **{"one-seed": "1"})
    assert list(app.dataframe[0].value)[2:] == ["routine (rounds 1), seed 1", "stay"]


def test_long_names_keep_the_settings_in_which_they_differ():
    names = [f"rnn (width 16, place_width 8, rounds {rounds})" for rounds in (1, 2)]
    others = ["stay", "routine (rounds 2, batch_size 64, learning_rate 0.1)"]
    assert abbreviate_method_names(names + others) == ["rnn (rounds 1, …)", "rnn (rounds 2, …)", *others]
