import sys
from types import ModuleType

import pytest
import torch
from torch import nn

import trajcal
from trajcal import InputError
from trajcal.prediction.fingerprint import compute_fingerprint
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.prediction.synthetic import make_synthetic_visits
from trajcal.quality.layers import LayerConfig

CITY = make_synthetic_visits(2, 5)[2]
NETWORK_SOURCE = """
import trajcal
from torch import nn

SCALE = 1.0

class Custom(trajcal.Network):
    window = 8

    def __init__(self, city, shape):
        super().__init__(city, shape)
        self.table = nn.Embedding(city.places, city.places)

    def forward(self, batch):
        return SCALE * self.table(batch.place)
"""


def compile_network(source):
    namespace = {"__name__": "notebook"}
    exec(source, namespace)
    return namespace["Custom"]


def hash_source(source):
    torch.manual_seed(0)
    return compute_fingerprint(compile_network(source)(CITY, LayerConfig()))


def test_digest_of_a_class_without_a_source_file_depends_only_on_its_code():
    equivalent_sources = [NETWORK_SOURCE, NETWORK_SOURCE, "# a comment\n" + NETWORK_SOURCE]
    edits = [
        ("SCALE *", "SCALE +"),
        ("SCALE = 1.0", "SCALE = 2.0"),
        ("window = 8", "window = 9"),
        (".place)", ".slot)"),
    ]
    assert len({hash_source(code) for code in equivalent_sources}) == 1
    assert len({hash_source(NETWORK_SOURCE.replace(*edit)).code for edit in [("", ""), *edits]}) == 5


@pytest.mark.parametrize(
    ("definition", "expression"),
    [
        ("import argparse; cfg = argparse.Namespace(k=VALUE)", "cfg.k"),
        ("import dataclasses\n@dataclasses.dataclass\nclass Config:\n    k: int = 0\ncfg = Config(VALUE)", "cfg.k"),
        ("class Config:\n    __slots__ = ('k',)\ncfg = Config(); cfg.k = VALUE", "cfg.k"),
        ("import collections; cfg = collections.namedtuple('Config', 'k')(VALUE)", "cfg.k"),
        ("import enum; cfg = enum.Enum('Level', 'A B')(VALUE)", "cfg.value"),
        ("import numpy as np; cfg = np.full(5_000, 1.0); cfg[2_500] = VALUE", "cfg.sum()"),
        ("import pandas as pd; cfg = pd.DataFrame({'id': ['a'], 'k': [VALUE]})", "cfg['k'].sum()"),
        ("import torch; cfg = torch.tensor(VALUE)", "cfg"),
        ("import functools; cfg = functools.partial(max, VALUE)", "cfg(0)"),
        ("import functools; cfg = functools.cache(lambda: VALUE)", "cfg()"),
        ("import torch; cfg = torch.no_grad()(lambda: VALUE)", "cfg()"),
        ("k = VALUE", "sum(k for _ in range(2))"),
        ("import my_config; my_config.k = VALUE", "my_config.k"),
        ("import os; os.environ['MY_K'] = 'VALUE'", "int(os.environ['MY_K'])"),
    ],
)
def test_digest_covers_every_value_that_the_code_reads(definition, expression, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_config", ModuleType("my_config"))
    monkeypatch.setenv("MY_K", "")
    source = definition + NETWORK_SOURCE.replace("SCALE *", f"{expression} *")
    first, repeated, changed = (hash_source(source.replace("VALUE", value)) for value in "112")
    assert first == repeated and first.code != changed.code


def test_run_is_not_reused_if_a_value_cannot_be_read():
    source = "import threading; lock = threading.Lock()" + NETWORK_SOURCE.replace("SCALE *", "lock.locked() +")
    first, second = (hash_source(source) for _ in range(2))
    assert first.code == second.code and first.state != second.state


def test_run_is_trained_again_when_a_file_that_the_constructor_reads_changes(study, tmp_path):
    path = tmp_path / "k.txt"
    source = NETWORK_SOURCE.replace("self.table =", "self.k = int(PATH.read_text()); self.table =")
    network = compile_network(f"import pathlib; PATH = pathlib.Path({str(path)!r}){source}")
    run_ids = []
    for value in "112":
        path.write_text(value)
        run_ids.append(trajcal.train(study, network, rounds=1).id)
    assert run_ids[0] == run_ids[1] != run_ids[2] and len(trajcal.compare(study).methods) == 2
    with pytest.raises(InputError, match="model='markov'"):
        trajcal.train(study, "markov")


@pytest.mark.parametrize("name", NEURAL_MODELS)
def test_builtin_networks_pass_the_conformance_check(name):
    trajcal.check_network(MODELS[name].load_class())


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, logits: logits[..., 1:], "shape"),
        (lambda self, logits: logits * torch.nan, "not finite"),
        (lambda self, logits: logits * 0, "does not learn"),
        (lambda self, logits: nn.functional.dropout(logits, 0.01), "each time"),
        (lambda self, logits: logits + self.__dict__.setdefault("noise", torch.rand(logits.shape[-1])), "once stored"),
        (lambda self, logits: logits + logits.mean(dim=0), "other users"),
        (lambda self, logits: logits + logits.mean(dim=1, keepdim=True), "later visits"),
    ],
)
def test_conformance_error_names_the_violation(forward, message):
    class Broken(compile_network(NETWORK_SOURCE)):
        learning_rate = 0.05

        def forward(self, batch):
            return forward(self, super().forward(batch))

    with pytest.raises(InputError, match=message):
        trajcal.check_network(Broken)


def test_update_skips_steps_that_need_the_custom_class(study):
    network = compile_network(NETWORK_SOURCE)
    run = trajcal.train(study, network, rounds=1)
    forecast = trajcal.predict(study, network)
    trajcal.clean(study, method="rules")
    result = trajcal.update(study, refit=True)
    assert "slots" in result["updated"] and not {"run", "next"} & set(result["updated"])
    assert (study.get_selected("run").id, study.get_selected("next").id) == (run.id, forecast.id)
    assert "trajcal.train" in result["notes"][0] and "trajcal.predict" in result["notes"][1]
    with pytest.raises(InputError, match=r"trajcal\.predict"):
        trajcal.update(study, only=["next"])
