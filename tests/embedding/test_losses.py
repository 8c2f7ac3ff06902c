"""Whatever the sampler and the loss, the run corrects the class mix exactly once."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import WeightedRandomSampler

import imbtrain as it
from imbtrain.callbacks.embedding import EmbeddingSMOTE
from tests.embedding.support import METHODS, Module, fit, loader, recalls, weights

SIZES = torch.tensor([1216.0, 64.0])
PRIOR = SIZES / SIZES.sum()
COSTS = it.CostMatrix.binary(fp=1, fn=4)


def focal(logits, y):
    losses = F.cross_entropy(logits, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def pos_weighted(logits, y):
    return F.binary_cross_entropy_with_logits(logits[:, 0], y.float(), pos_weight=torch.tensor(4))


def shifted_in_place(logits, y):
    logits += PRIOR.log()
    return F.cross_entropy(logits, y)


# The loss, the head's outputs, and the rare-to-common mix that it trains for.
KNOWN = {
    "plain": (None, 2, 1 / 19),
    "one logit": (None, 1, 1 / 19),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), 2, 1 / 19),
    "pos_weight": (pos_weighted, 1, 4 / 19),
    "offset": (lambda z, y: F.cross_entropy(z + PRIOR.log() / 2, y), 2, 19**-0.5),
    "offset in place": (shifted_in_place, 2, 1),
    "smoothing": (nn.CrossEntropyLoss(label_smoothing=0.1), 2, 0.095 / 0.905),
    "weights and smoothing": (
        nn.CrossEntropyLoss(torch.tensor([1, 2.0]), label_smoothing=0.2),
        2,
        0.28 / 0.86,
    ),
    "own smoothing": (it.losses.Loss(label_smoothing=0.1), 2, 0.095 / 0.905),
    "cost weights": (it.CostWeightedCrossEntropy(COSTS), 2, 4 / 19),
    "logit adjusted": (it.LogitAdjustedLoss(SIZES), 1, 1),
    "ldam": (it.LDAMLoss(SIZES, scale=1), 2, math.exp(-0.5 * 19**-0.25) / 19),
}
OTHERS = {
    "weights": nn.CrossEntropyLoss(1 / PRIOR),
    "heavy weights and smoothing": nn.CrossEntropyLoss(1 / PRIOR, label_smoothing=0.1),
    "focal": focal,
    "own focal": it.FocalLoss(),
    "class balanced": it.ClassBalancedLoss(SIZES),
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_offset_is_what_the_loss_leaves_to_correct(name):
    criterion, outputs, mix = KNOWN[name]
    callback = EmbeddingSMOTE("head")
    fit(callback, Module(outputs, criterion), steps=80)
    assert callback.stats()["offset"].diff().item() == pytest.approx(math.log(mix), abs=0.08)


@pytest.mark.parametrize("name", [*OTHERS, "smoothing", "offset"])
def test_both_classes_end_up_recalled_alike(name):
    criterion = OTHERS[name] if name in OTHERS else KNOWN[name][0]
    common, rare = recalls(fit(EmbeddingSMOTE("head"), Module(2, criterion, lr=3e-3), steps=160))
    assert abs(common - rare) < 0.2
    assert common + rare > 1.4


def test_weights_divided_by_the_batchs_total_count_for_what_they_are():
    # One batch in ten has a rare row, which then takes nearly all of that batch's weight.
    callback = EmbeddingSMOTE("head")
    module = Module(2, nn.CrossEntropyLoss(torch.tensor([1.0, 1e4])))
    data = loader((639, 1))
    fit(callback, module, data, steps=160)
    assert callback.stats()["offset"].diff().item() == pytest.approx(math.log(1 / 9), abs=0.15)


def test_weights_that_start_late_are_noticed():
    class Deferred(Module):
        def loss(self, logits, y):
            weight = 1 / PRIOR[y] if self.global_step >= 20 else 1
            return (weight * F.cross_entropy(logits, y, reduction="none")).mean()

    callback = EmbeddingSMOTE("head")
    fit(callback, Deferred(lr=1e-3), steps=160)
    assert callback.stats()["offset"].abs().max() < 0.2


def test_the_synthetic_loss_follows_the_size_of_the_real_one():
    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    mean = fit(EmbeddingSMOTE("head", refit=False), Plain(lr=0.1))
    summed = fit(
        EmbeddingSMOTE("head", refit=False),
        Plain(2, nn.CrossEntropyLoss(reduction="sum"), lr=0.1 / 64),
    )
    torch.testing.assert_close(weights(mean), weights(summed))


def test_a_loss_that_decides_by_argmax_keeps_its_decisions():
    costs = it.CostMatrix.binary(fp=1, fn=5)
    alone, helped = (
        recalls(fit(callbacks, Module(2, it.ExpectedCostLoss(costs), lr=3e-3), steps=160))
        for callbacks in ([], [EmbeddingSMOTE("head")])
    )
    torch.testing.assert_close(helped, alone, atol=0.1, rtol=0)


def test_a_head_that_scores_actions_is_refused():
    costs = it.CostMatrix.from_actions({"approve": [0, 50], "review": [3, 3], "block": [20, 0]})
    with pytest.raises(ValueError, match="scores actions, not classes"):
        fit(EmbeddingSMOTE("head"), Module(3, it.ExpectedCostLoss(costs)))


@pytest.mark.parametrize("ratio", [1.0, 0.5, 0.1])
@pytest.mark.parametrize("mix", [0.25, 1])
def test_the_offset_is_what_the_sampler_leaves_to_correct(ratio, mix):
    labels = loader().dataset.tensors[1]
    callback = EmbeddingSMOTE("head", ratio)
    fit(callback, data=loader(sampler=it.UnderSampler(labels, ratio=mix, seed=0)), steps=32)
    expected = math.log(mix / max(ratio, mix))
    assert callback.stats()["offset"].diff().item() == pytest.approx(expected, abs=0.05)


def test_a_sampler_from_elsewhere_is_seen_too():
    labels = loader().dataset.tensors[1]
    callback = EmbeddingSMOTE("head")
    module = Module()
    fit(callback, module, loader(sampler=WeightedRandomSampler(1 / PRIOR[labels], 1280)), steps=64)
    assert callback.stats()["offset"].abs().max() < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_each_method_lifts_the_rare_classes(method):
    data = loader((1200, 60, 20))
    plain, lifted = (
        recalls(fit(callbacks, Module(3, lr=3e-3), data, steps=100), 3)
        for callbacks in ([], [method("head")])
    )
    assert lifted.mean() > plain.mean() + 0.15


def test_an_output_that_no_row_uses_is_not_lifted():
    module = fit(EmbeddingSMOTE("head"), Module(3), steps=60)
    assert module(loader().dataset.tensors[0]).argmax(1).max() == 1


@pytest.mark.parametrize("method", [METHODS[0], METHODS[-1]])
def test_the_synthetic_loss_can_be_chosen(method):
    loss = nn.CrossEntropyLoss()
    default, same, other = (
        weights(fit(method("head", loss=choice))) for choice in (None, loss, it.FocalLoss())
    )
    torch.testing.assert_close(same, default, atol=1e-4, rtol=0)
    assert (other - default).abs().max() > 1e-2
    assert loss.reduction == "mean"
