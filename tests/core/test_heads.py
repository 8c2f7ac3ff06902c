"""The head is the layer that the data shows to be last, wherever it was defined."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import imbtrain as it
from imbtrain.heads import HeadSearch, named_head
from imbtrain.patching import MethodPatch
from tests.support import PlainModule, blobs, quiet_trainer


class HeadFirst(PlainModule):
    """Two features and two classes, so widths cannot tell which layer comes first."""

    def __init__(self):
        super().__init__()
        del self.encoder
        self.head = nn.Linear(16, 2)
        self.encoder = nn.Linear(2, 16)


def head_of(layers, forward):
    search = HeadSearch(model := nn.ModuleDict(layers))
    search.run(forward, model, torch.ones(3, 6))
    return search.head()


def test_a_head_that_was_defined_first_is_found():
    torch.manual_seed(0)
    (x, y), module = blobs([600, 60], features=2, spread=2), HeadFirst()
    rows, sampler = TensorDataset(x, y), it.ClusterSampler(x, y, 0.2)
    smote, calibrate = it.EmbeddingSMOTE(), it.Calibrate()
    trainer = quiet_trainer(max_epochs=4, callbacks=[smote, calibrate, it.RefreshSampler(1)])
    trainer.fit(module, DataLoader(rows, 64, sampler=sampler), DataLoader(rows, 660))
    assert "embedding/head/bank_fill" in trainer.callback_metrics
    torch.testing.assert_close(calibrate.held_out.logits, module(x))
    features = it.embed(module, DataLoader(rows, 660)).tensors[0]
    torch.testing.assert_close(features, module.encoder(x).relu())


def test_layers_that_feed_another_or_never_run_are_no_candidates():
    layers = {"out": nn.Linear(6, 2), "gate": nn.Linear(6, 1), "spare": nn.Linear(6, 3)}
    assert head_of(layers, lambda m, x: m.out(x * m.gate(x).sigmoid())) == "out"


def test_a_layer_whose_result_is_unused_or_a_wide_projection_gives_way():
    layers = {"pooler": nn.Linear(6, 4), "out": nn.Linear(6, 2), "project": nn.Linear(6, 32)}
    assert head_of(layers, lambda m, x: (m.pooler(x), m.out(x))[1]) == "out"
    assert head_of(layers, lambda m, x: m.out(x).sum() + m.project(x).sum()) == "out"


def test_two_heads_or_none_must_be_named():
    layers = {"main": nn.Linear(6, 2), "aux": nn.Linear(6, 5)}
    with pytest.raises(ValueError, match=r"\['main', 'aux'\]"):
        head_of(layers, lambda m, x: {"a": m.main(x), "b": m.aux(x)})
    with pytest.raises(ValueError, match=r"No nn\.Linear ran"):
        head_of(layers, lambda m, x: F.relu(x))
    with pytest.raises(ValueError, match=r"'fc' is not a submodule.*'head'"):
        named_head(PlainModule(), "fc")


@pytest.mark.parametrize("first_off", [0, 1])
def test_patches_come_off_in_any_order(first_off):
    layer = nn.Identity()
    patches = [MethodPatch(layer, "forward", lambda f, x, n=n: f(x) + n).apply() for n in (1, 10)]
    assert layer(0) == 11
    patches.pop(first_off).remove()
    assert layer(0) == (1 if first_off else 10)
    patches[0].remove()
    assert "forward" not in vars(layer)
