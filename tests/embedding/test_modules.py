"""The kinds of module that are served, and those that are refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import imbtrain as it
from imbtrain.callbacks.embedding import EmbeddingADASYN, EmbeddingMixup, EmbeddingSMOTE
from tests.embedding.support import METHODS, Module, fit, loader, stepping, weights
from tests.support import blobs


@pytest.fixture(scope="module")
def reference():
    return weights(fit(EmbeddingSMOTE("head")))


@pytest.mark.parametrize(
    ("key", "labels"), [("labels", None), ("fraud", "fraud"), ("y", lambda batch: batch["y"])]
)
def test_dict_batches_and_outputs(key, labels, reference):
    class Keyed(Module):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(self(batch["x"]), batch[key]), "index": batch_idx}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["index"] == batch_idx

    data = DataLoader([{"x": x, key: y} for x, y in loader().dataset], 64)
    assert torch.equal(
        weights(fit(EmbeddingSMOTE("head", labels=labels), Keyed(), data)), reference
    )


def test_one_squeezed_logit_with_float_labels_and_a_last_batch_of_one():
    class Squeezed(nn.Linear):
        def forward(self, rows):
            return super().forward(rows).squeeze(-1)

    x, y = blobs([120, 9])
    module = stepping(lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), y))
    module.head, callback = Squeezed(16, 1), EmbeddingSMOTE("head")
    fit(callback, module, DataLoader(TensorDataset(x, y.float()), 64))
    assert callback.stats()["synthetic_rows"].min() > 300


def test_synthetic_rows_stay_out_of_batch_norm_hooks_and_the_global_generator():
    def run(callbacks):
        module, calls = Module(), []
        module.encoder.requires_grad_(False)
        module.head = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2))
        module.head.register_forward_hook(lambda *_: calls.append(1))
        fit(callbacks, module)
        assert all(layer.training for layer in module.modules())
        return (
            module.head[0].running_var,
            module.head[0].num_batches_tracked,
            len(calls),
            torch.rand(1),
        )

    torch.testing.assert_close(run([EmbeddingSMOTE("head")]), run([]), atol=0, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_with_no_refit_synthetic_rows_train_the_encoder(method):
    offset_only, full = (fit(method("head", weight=w, refit=False), steps=5) for w in (0, 1))
    assert not torch.allclose(offset_only.encoder[0].weight, full.encoder[0].weight)


def test_warmup_delays_the_synthetic_rows_and_the_refits():
    callback = EmbeddingSMOTE("head", warmup=17, refit=False)
    fit(callback)
    assert callback.stats()["synthetic_rows"].sum() == 3 * 64
    waiting, offset_only = (fit(EmbeddingSMOTE(**only)) for only in ({"warmup": 21}, {"weight": 0}))
    assert torch.equal(weights(waiting), weights(offset_only))


@pytest.mark.parametrize("method", [EmbeddingSMOTE, EmbeddingMixup])
@pytest.mark.parametrize("ignored", [-100, 255])
def test_tokens_with_ignored_labels_change_nothing(method, ignored):
    def step(module, x, y):
        return F.cross_entropy(module(x).transpose(1, 2), y, ignore_index=ignored)

    x, y = loader().dataset.tensors
    x = F.pad(x.view(-1, 8, 6), (0, 0, 0, 3), value=50.0)
    y = F.pad(y.view(-1, 8), (0, 3), value=ignored)
    data = DataLoader(TensorDataset(x, y), 8)
    tokens = fit(method("head", ignore_index=ignored), stepping(step), data, steps=6)
    torch.testing.assert_close(
        weights(tokens), weights(fit(method("head"), steps=6)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("method", [EmbeddingSMOTE, EmbeddingMixup])
def test_a_batch_with_every_label_ignored(method):
    x, y = loader().dataset.tensors
    y[:64] = y[128:192] = -100
    module = Module(2, it.losses.Loss())
    assert weights(fit(method(), module, DataLoader(TensorDataset(x, y), 64))).isfinite().all()


def test_a_head_that_pools():
    module = Module()
    module.encoder.append(nn.Unflatten(1, (4, 2, 2)))
    module.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    callback = EmbeddingSMOTE("head")
    fit(callback, module)
    assert callback.stats()["refits"] > 0


def test_a_thousand_classes():
    callback = EmbeddingADASYN("head")
    module = fit(callback, Module(1000), loader([4] * 300 + [1] * 700), steps=40)
    assert weights(module).isfinite().all()
    assert callback.stats()["synthetic_rows"].count_nonzero() > 200


def test_two_heads_each_with_a_callback():
    def step(module, x, y):
        rows = module.encoder(x)
        return F.cross_entropy(module.head(rows), y) + F.cross_entropy(module.other(rows), 1 - y)

    module = stepping(step)
    module.other = nn.Linear(16, 2)
    callbacks = [EmbeddingSMOTE("head"), EmbeddingSMOTE("other", labels=lambda batch: 1 - batch[1])]
    fit(list(callbacks), module)
    first, second = (callback.stats()["offset"] for callback in callbacks)
    torch.testing.assert_close(first, second.flip(0), atol=1e-3, rtol=0)
    assert "training_step" not in vars(module)


def test_a_pass_without_gradients_is_left_alone(reference):
    def step(module, x, y):
        with torch.no_grad():
            module(x[:3])
        return module.loss(module(x), y)

    assert torch.equal(weights(fit(EmbeddingSMOTE("head"), stepping(step))), reference)


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_skipped_steps():
    module = stepping(lambda m, x, y: m.loss(m(x), y) if y.sum() % 2 else None)
    callback = EmbeddingSMOTE("head", refit=False)
    fit(callback, module)
    assert 0 < callback.stats()["synthetic_rows"].sum() < 19 * 64


def test_the_labels_that_the_loss_gets_are_those_that_count():
    callback = EmbeddingSMOTE()
    fit(callback, stepping(lambda m, x, y: m.loss(m(x), 1 - y)))
    assert callback.stats()["offset"].diff().item() == pytest.approx(2.94, abs=0.1)


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("other_first", [True, False])
def test_manual_optimisation_trains_alike(refit, other_first):
    def step(module, x, y):
        optimizer, logits = module.optimizers(), module(x)
        optimizer.zero_grad()
        losses = [module.loss(logits, y), 0 * module.encoder(x).sum()]
        for loss in losses[:: -1 if other_first else 1]:
            module.manual_backward(loss)
        optimizer.step()

    manual = stepping(step)
    manual.automatic_optimization = False
    fit(EmbeddingSMOTE("head", refit=refit), manual)
    assert torch.equal(weights(manual), weights(fit(EmbeddingSMOTE("head", refit=refit))))
    assert "manual_backward" not in vars(manual)


STEPS = {
    "runs twice": lambda m, x, y: m.loss(m(x), y) + m.loss(m(-x), y),
    "is scaled": lambda m, x, y: m.loss(m(x) / 2, y),
    "scaled before the loss": lambda m, x, y: m.loss(m(x).mul_(16), y),
    "output of 'head' is scaled": lambda m, x, y: m.loss(30 * (m(x) - 0.1 * y[:, None]), y),
    "did not run": lambda m, x, y: m.loss(F.linear(m.encoder(x), m.head.weight), y),
    "does not depend": lambda m, x, y: m(x).detach().sum() + m.encoder(x).sum(),
    "labels have shape": lambda m, x, y: m.loss(m(x[:10]), y[:10]),
    "takes no softmax": lambda m, x, y: F.nll_loss(m(x), y),
}


@pytest.mark.parametrize("outputs", [2, 3])
@pytest.mark.parametrize("reason", STEPS)
def test_a_step_that_would_give_a_wrong_result_is_refused(reason, outputs):
    module = stepping(STEPS[reason], outputs=outputs)
    with pytest.raises(ValueError, match=reason):
        fit(EmbeddingSMOTE("head"), module)
    assert module.global_step <= 8


def test_a_hidden_layer_is_refused_as_the_head():
    with pytest.raises(ValueError, match="passes through another layer"):
        fit(EmbeddingSMOTE("encoder.2"))


@pytest.mark.parametrize(
    ("change", "reason"), [(lambda y: y * 0.9, "Pass class indices"), (lambda y: y + 1, "outside")]
)
def test_bad_labels_are_refused(change, reason):
    with pytest.raises(ValueError, match=reason):
        fit(EmbeddingSMOTE("head", labels=lambda batch: change(batch[1])))


def test_set_ups_that_are_refused_before_the_first_batch():
    class Iterating(Module):
        def training_step(self, dataloader_iter):
            raise AssertionError

    squashed = Module()
    squashed.head = nn.Sequential(squashed.head, nn.Softmax(1))
    for module, reason in [
        (squashed, "ends in Softmax"),
        (Iterating(), "hides them"),
    ]:
        with pytest.raises(ValueError, match=reason):
            fit(EmbeddingSMOTE("head"), module)
    with pytest.raises(ValueError, match="Two embedding callbacks"):
        fit([EmbeddingSMOTE("head"), EmbeddingADASYN()])


@pytest.mark.parametrize(
    "bad",
    [
        {"ratio": 2}, {"k": 0}, {"k": 33, "bank_size": 32},
        {"weight": -1}, {"rows": 1}, {"warmup": 0.5},
        {"metric": "l1"}, {"clean": True}, {"loss": "focal"}, {"bank_size": 0}, {"seed": -1},
        {"loss": nn.CrossEntropyLoss(torch.ones(2))}, {"loss": it.LogitAdjustedLoss([9, 1])},
    ],
    ids=str,
)  # fmt: skip
def test_bad_arguments_are_named(bad):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(bad))}="):
        EmbeddingSMOTE(**bad)
