import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import trajcal
from trajcal import InputError
from trajcal.release.audit_log import read_release_log


def import_cycles(path, place_count, user_count):
    """Import 60 visits per user, who cycles through three places of their own."""
    rng = np.random.default_rng(place_count)
    places = np.concatenate([np.tile(rng.choice(place_count, 3, replace=False), 20) for _ in range(user_count)])
    times = np.tile(pd.date_range("2024-03-04", periods=60, freq="4h"), user_count)
    visits = pd.DataFrame({"user": np.arange(user_count).repeat(60), "time": times, "place": places})
    trajcal.import_records(path, visits, visits=True, timezone="UTC")
    return trajcal.Study(path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    study = import_cycles(tmp_path_factory.mktemp("source") / "study", 30, 12)
    trajcal.train(study, rounds=3)
    trajcal.export_model(study, study.path.parent / "routine.safetensors")
    return study


def test_exported_model_applies_and_fine_tunes_in_another_city(source, tmp_path):
    target = import_cycles(tmp_path / "target", 9, 3)
    model_file = source.path.parent / "routine.safetensors"
    exported = load_file(model_file)
    applied = trajcal.train(target, pretrained=model_file, fine_tune=False)
    assert applied.summary["all"]["top1"] > 95 and "rounds" not in applied.summary
    np.testing.assert_equal(load_file(applied.get_path("weights.safetensors")), exported)
    tuned = trajcal.train(target, pretrained=model_file, rounds=1, learning_rate=1e-4)
    change = np.abs(load_file(tuned.get_path("weights.safetensors"))["place.weight"] - exported["place.weight"]).max()
    assert 0 < change < 0.01
    assert all("pretrained routine.safetensors" in name for name in trajcal.compare(target).methods)
    assert trajcal.predict(target, run=applied.id).summary["users"] == 3
    assert read_release_log(source)["table"].iloc[-1] == "routine model"


def test_run_follows_the_content_of_the_model_file(source, tmp_path):
    model_file = tmp_path / "model.safetensors"
    weights = load_file(source.path.parent / "routine.safetensors")
    run_ids = set()
    for value in (0, 0, 1):
        save_file(weights | {"unseen": np.array(value, np.float32)}, model_file, {"trajcal_model": "routine"})
        run_ids.add(trajcal.train(source, pretrained=model_file, fine_tune=False).id)
    assert len(run_ids) == 2


def test_forecast_network_applies_in_another_city(source, tmp_path):
    trajcal.predict(source, days=1, sequences=False)
    model_file = trajcal.export_model(source, tmp_path / "days.safetensors", forecast=True)["file"]
    target = import_cycles(tmp_path / "target", 9, 3)
    forecast = trajcal.predict(target, days=1, sequences=False, pretrained=model_file, fine_tune=False)
    np.testing.assert_equal(load_file(forecast.get_path("habits.safetensors")), load_file(model_file))
    assert forecast.summary["held_out"][0]["top1"] > 95
    with pytest.raises(InputError, match="--days N"):
        trajcal.train(target, pretrained=model_file)


def test_invalid_model_files_and_options_are_rejected(source, tmp_path):
    model_file = source.path.parent / "routine.safetensors"
    (tmp_path / "cut.safetensors").write_bytes(model_file.read_bytes()[:-9])
    save_file({"x": np.zeros(1)}, tmp_path / "other.safetensors", {"trajcal_model": "routine"})
    for options, message in (
        ({"pretrained": tmp_path / "missing"}, "not a file"),
        ({"pretrained": tmp_path / "cut.safetensors"}, "damaged"),
        ({"pretrained": tmp_path / "other.safetensors"}, "other layers"),
        ({"pretrained": model_file, "model": "rnn"}, "only"),
        ({"fine_tune": False}, "needs"),
    ):
        with pytest.raises(InputError, match=message):
            trajcal.train(source, **options)
    with pytest.raises(InputError, match="tied to"):
        trajcal.export_model(source, tmp_path / "x.safetensors", run=trajcal.train(source, model="markov").id)
