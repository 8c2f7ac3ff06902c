import pickle
from argparse import Namespace
from collections import defaultdict
from functools import partial
from http import HTTPStatus

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from sklearn.metrics import average_precision_score, log_loss
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import imbtrain as it
from tests.support import PlainModule, blobs, quiet_trainer

COSTS = it.CostMatrix.binary(fp=1, fn=20)
TRAIN, VAL = blobs([600, 40], spread=0.6), blobs([400, 30], spread=0.6, seed=1)


def near(value, **tolerance):
    return pytest.approx(float(value), **tolerance)


def loader(data, **options):
    return DataLoader(TensorDataset(*data), batch_size=64, **options)


def fit(model, *callbacks, train=TRAIN, val=VAL, **options):
    trainer = quiet_trainer(callbacks=list(callbacks), **{"max_epochs": 2} | options)
    trainer.fit(model, loader(train), loader(val) if isinstance(val, tuple) else val)
    return trainer


def assert_belongs_to(calibrate, model, val=VAL, **options):
    logits = model.eval()(val[0]).detach()
    expected = it.Calibrator(max(logits.shape[1], 2)).fit(logits, val[1], **options)
    torch.testing.assert_close(calibrate.probabilities(logits), expected(logits), atol=1e-5, rtol=0)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("oversampler", ["EmbeddingSMOTE", "EmbeddingADASYN"])
def test_rebalanced_training_gives_true_probabilities_and_cheap_decisions(oversampler):
    (x, labels), val, (test_x, test_y) = (blobs([9800, 200], spread=0.6, seed=s) for s in range(3))
    model, calibrate = PlainModule(), it.Calibrate("head", costs=COSTS)
    train = loader((x, labels), sampler=it.UnderSampler(labels, ratio=0.1))
    trainer = quiet_trainer(callbacks=[getattr(it, oversampler)("head"), calibrate], max_epochs=3)
    trainer.fit(model, train, DataLoader(TensorDataset(*val), 2048))

    logits = model.eval()(test_x).detach()
    probs, actions = calibrate.probabilities(logits)[:, 1], calibrate.decide(logits)
    assert logits.softmax(1)[:, 1].mean() > 0.1
    assert probs.mean().item() == near(0.02, abs=0.003)
    assert probs[actions == 1].mean().item() == near(test_y[actions == 1].float().mean(), abs=0.04)
    assert actions.equal((probs > 1 / 21).long())
    assert COSTS.incurred(actions, test_y).mean() < 0.75 * 20 * 0.02


@pytest.mark.parametrize(("outputs", "sizes"), [(1, [400, 30]), (2, [400, 30]), (3, [400, 30, 20])])
def test_logs_average_precision_and_cost(outputs, sizes):
    train, (x, y) = blobs(sizes), blobs(sizes, seed=1)
    model, calibrate = PlainModule(outputs=outputs), it.Calibrate()
    logged = fit(model, calibrate, train=train, val=(x, y)).callback_metrics
    logits = model(x).detach()
    probs = calibrate.probabilities(logits.double())
    classes = range(len(sizes) == 2, len(sizes))
    aps = [average_precision_score(y == c, probs[:, c]) for c in classes]
    assert logged["val/ap"].item() == near(sum(aps) / len(aps), abs=1e-5)
    assert logged["val/log_loss"].item() == near(log_loss(y, probs), abs=1e-5)
    wrong = calibrate.decide(logits) != y
    assert logged["val/cost"].item() == near((wrong / y.bincount()[y]).sum(), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 3, "check_val_every_n_epoch": 2},
        {"max_epochs": 1, "check_val_every_n_epoch": 5, "num_sanity_val_steps": 0},
        {"max_steps": 13, "val_check_interval": 4},
    ],
)
def test_is_current_when_the_fit_ends_between_validations(options):
    model, calibrate = PlainModule(), it.Calibrate("head")
    fit(model, calibrate, **options)
    assert_belongs_to(calibrate, model)


def test_follows_weights_that_a_later_callback_swaps_in():
    model, calibrate = PlainModule(), it.Calibrate("head")
    fit(model, calibrate, StochasticWeightAveraging(0.05, swa_epoch_start=1), max_epochs=4)
    assert_belongs_to(calibrate, model)


def test_each_checkpoint_holds_the_calibrator_of_its_weights(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=7, save_top_k=-1)
    fit(PlainModule(), it.Calibrate("head", COSTS), saver, enable_checkpointing=True, max_epochs=3)
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) == 4
    for path in paths:
        restored = it.Calibrate.from_checkpoint(path)
        assert restored.costs == COSTS
        assert_belongs_to(restored, PlainModule.load_from_checkpoint(path))


@pytest.mark.parametrize("order", [1, -1])
def test_checkpoints_of_averaged_weights_hold_their_calibrator(tmp_path, order):
    averaging = pytest.importorskip("lightning.pytorch.callbacks.weight_averaging").WeightAveraging
    model, calibrate = PlainModule(), it.Calibrate("head")
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=7, save_top_k=-1)
    fit(model, *[calibrate, averaging()][::order], saver, enable_checkpointing=True)
    assert_belongs_to(calibrate, model)
    for name in ("epoch=0-step=7.ckpt", "epoch=1-step=14.ckpt"):
        path = tmp_path / name
        assert_belongs_to(
            it.Calibrate.from_checkpoint(path), PlainModule.load_from_checkpoint(path)
        )

    torch.manual_seed(0)
    unsaved = PlainModule()
    fit(unsaved, averaging())
    torch.testing.assert_close(model.state_dict(), unsaved.state_dict(), atol=0, rtol=0)


def test_extra_passes_leave_no_trace_on_training(tmp_path):
    class Counting(PlainModule):
        validated = 0

        def training_step(self, batch, batch_idx):
            return self.loss(self(nn.functional.dropout(batch[0], 0.2, self.training)), batch[1])

        def validation_step(self, batch):
            self.log("rows", float(len(batch[0])))
            self(batch[0])
            self.validated += 1

    models = []
    for callbacks in ([], [it.Calibrate("head")]):
        torch.manual_seed(0)
        saver = ModelCheckpoint(tmp_path / str(len(models)), every_n_train_steps=3)
        models.append(Counting())
        fit(models[-1], *callbacks, saver, enable_checkpointing=True)
    assert models[0].validated == models[1].validated
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=0, rtol=0)
    assert not models[1].head._forward_hooks
    assert not models[1]._forward_hooks


def test_a_broken_fit_leaves_no_hook_and_no_stale_calibrator():
    class Failing(PlainModule):
        def training_step(self, batch, batch_idx):
            pickle.dumps(self.head)
            if self.global_step == 14:
                raise KeyError
            return super().training_step(batch, batch_idx)

    model, calibrate = Failing(), it.Calibrate("head")
    with pytest.raises(KeyError):
        fit(model, calibrate)
    assert not model.head._forward_hooks
    with pytest.raises(ValueError, match="no calibrator"):
        calibrate.decide(torch.zeros(1, 2))


def test_validating_other_data_does_not_refit():
    model, calibrate = PlainModule(), it.Calibrate("head")
    fit(model, calibrate).validate(model, loader(blobs([50, 50])), verbose=False)
    assert_belongs_to(calibrate, model)


def test_per_row_costs_come_from_the_batch(tmp_path):
    amounts = torch.rand(len(VAL[1])) * 40
    calibrate = it.Calibrate("head", lambda batch: it.CostMatrix.binary(fp=1, fn=batch[2]))
    model = PlainModule()
    trainer = fit(model, calibrate, val=(*VAL, amounts))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    restored = it.Calibrate.from_checkpoint(tmp_path / "last.ckpt")
    logits, costs = model(VAL[0]).detach(), it.CostMatrix.binary(fp=1, fn=amounts)
    probs = restored.probabilities(logits)
    actions = restored.decide(logits, costs)
    assert actions.equal((probs[:, 1] * amounts > probs[:, 0]).long())
    cost = costs.incurred(actions, VAL[1]).mean()
    assert trainer.callback_metrics["val/cost"].item() == near(cost, rel=1e-5)
    with pytest.raises(ValueError, match="row by row"):
        restored.decide(logits)


def test_the_classifier_takes_no_cost_column_for_weights():
    models = []
    for extra in ((), (torch.rand(len(TRAIN[1])) * 40,)):
        torch.manual_seed(0)
        models.append(it.Classifier(it.MLP(6, 2)))
        fit(models[-1], train=(*TRAIN, *extra))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_a_sampler_built_on_other_labels_is_caught():
    train = loader(TRAIN, sampler=it.UnderSampler(TRAIN[1][:300]))
    with pytest.raises(ValueError, match="300 rows"):
        quiet_trainer(callbacks=[it.Calibrate()]).fit(PlainModule(), train, loader(VAL))


def test_a_prior_equals_row_weights_in_the_logged_figures():
    rate = VAL[1].float().mean()
    weights = torch.where(VAL[1] == 1, 0.01 / rate, 0.99 / (1 - rate))
    logged = []
    for options in ({"prior": [0.99, 0.01]}, {"weights": 2}):
        torch.manual_seed(0)
        model, calibrate = PlainModule(), it.Calibrate("head", COSTS, **options)
        logged.append(fit(model, calibrate, val=(*VAL, weights)).callback_metrics["val/ap"])
        probs = calibrate.probabilities(model(VAL[0]).detach())[:, 1]
        assert (probs * weights).mean().item() == near(0.01, rel=0.1)
    assert logged[0].item() == near(logged[1], abs=1e-5)


def test_per_token_heads_skip_ignored_labels():
    class Tokens(PlainModule):
        def training_step(self, batch, batch_idx):
            return self.loss(self(batch[0]).flatten(0, 1), batch[1].flatten())

    x, y = VAL[0].view(-1, 5, 6), VAL[1].view(-1, 5).clone()
    y[:, -1] = -100
    model, calibrate = Tokens(), it.Calibrate("head")
    fit(model, calibrate, train=(x, y), val=(x, y))
    assert_belongs_to(calibrate, model, (x[y >= 0], y[y >= 0]))


def test_one_of_several_validation_loaders_must_be_named():
    class Two(PlainModule):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self(batch[0])

    loaders = [loader(TRAIN), loader(VAL)]
    with pytest.raises(ValueError, match="dataloader_idx"):
        fit(Two(), it.Calibrate("head"), val=loaders)
    model, calibrate = Two(), it.Calibrate("head", dataloader_idx=1)
    fit(model, calibrate, val=loaders, max_steps=13, val_check_interval=4)
    assert_belongs_to(calibrate, model)


def test_works_with_the_other_import_path():
    methods = {k: v for k, v in vars(PlainModule).items() if k != "__init__" and callable(v)}
    model = type("Other", (pl.LightningModule,), methods)()
    model.encoder, model.head, model.lr = nn.Linear(6, 16), nn.Linear(16, 2), 0.01
    calibrate = it.Calibrate()
    fit(model, calibrate, trainer_class=pl.Trainer, max_steps=13, val_check_interval=4)
    assert_belongs_to(calibrate, model)


def test_works_compiled():
    model, calibrate = PlainModule(), it.Calibrate("head")
    fit(torch.compile(model, backend="eager"), calibrate, max_steps=13, val_check_interval=4)
    assert_belongs_to(calibrate, model)


def test_resume_ends_with_the_unbroken_runs_calibrator(tmp_path):
    whole = it.Calibrate("head")
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(PlainModule(), whole, saver, enable_checkpointing=True)
    resumed = it.Calibrate("head")
    quiet_trainer(callbacks=[resumed], max_epochs=2).fit(
        PlainModule(), loader(TRAIN), loader(VAL), ckpt_path=tmp_path / "epoch=0.ckpt"
    )
    torch.testing.assert_close(resumed.calibrator.state_dict(), whole.calibrator.state_dict())


class Rescaled(PlainModule):
    def forward(self, x):
        return super().forward(x) * 5


class TwoViews(PlainModule):
    def validation_step(self, batch, batch_idx):
        self(batch[0]) + self(-batch[0])


@pytest.mark.parametrize(
    ("module", "val", "message"),
    [
        (PlainModule, None, "needs validation data"),
        (PlainModule, loader(VAL, sampler=it.UnderSampler(VAL[1])), "UnderSampler"),
        (PlainModule, loader(VAL, sampler=WeightedRandomSampler(VAL[1] + 1.0, 99)), "Weighted"),
        (
            PlainModule,
            (VAL[0], nn.functional.one_hot(VAL[1]) | VAL[1][:, None]),
            "one for each logit",
        ),
        (Rescaled, VAL, "changes the output"),
        (TwoViews, VAL, "2 different outputs"),
    ],
)
def test_refuses_what_would_miscalibrate(module, val, message):
    with pytest.raises(ValueError, match=message):
        fit(module(), it.Calibrate("head"), val=val)


def test_refuses_losses_that_already_apply_the_costs():
    expected, weighted = it.ExpectedCostLoss(COSTS), it.CostWeightedCrossEntropy()

    def by_row(logits, y):
        return weighted(logits, y, costs=it.CostMatrix.binary(fp=1, fn=torch.rand(len(y))))

    for loss in (lambda logits, y: expected(logits, y), by_row):
        model = PlainModule()
        model.loss = loss
        with pytest.raises(ValueError, match="twice"):
            fit(model, it.Calibrate("head"))
    assert expected(torch.zeros(1, 2), torch.tensor([1])) > 0  # the hook is gone


def test_refuses_costs_that_are_bare_or_stored_by_row():
    with pytest.raises(TypeError, match="CostMatrix"):
        it.Calibrate(costs=torch.eye(2))
    with pytest.raises(ValueError, match="per-example"):
        it.Calibrate(costs=it.CostMatrix.binary(fp=1, fn=[1, 2]))


def test_a_checkpoint_without_a_calibrator_says_so(tmp_path):
    trainer = fit(PlainModule(), it.Calibrate("head"), trainer_class=L.Trainer)
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    with pytest.raises(ValueError, match="holds no calibrator"):
        it.Calibrate.from_checkpoint(tmp_path / "weights.ckpt")


@pytest.mark.parametrize("stage", ["test", "validate", "predict"])
def test_loading_other_weights_leaves_no_stale_calibrator(tmp_path, stage):
    class Tested(PlainModule):
        test_step = predict_step = PlainModule.validation_step

    model, calibrate = Tested(), it.Calibrate("head")
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = fit(model, calibrate, saver, enable_checkpointing=True)
    trainer.save_checkpoint(tmp_path / "bare.ckpt", weights_only=True)
    run = getattr(trainer, stage)
    for name in ("bare.ckpt", "epoch=0.ckpt"):
        run(model, loader(TRAIN), ckpt_path=tmp_path / name)
        assert_belongs_to(calibrate, model)
    run(model, loader(TRAIN), ckpt_path=tmp_path / "bare.ckpt")
    with pytest.raises(ValueError, match="no calibrator"):
        calibrate.decide(torch.zeros(1, 2))


@pytest.mark.parametrize("max_epochs", [2, 3])
def test_a_second_fit_of_one_trainer_ends_with_a_calibrator(max_epochs):
    model, calibrate = PlainModule(), it.Calibrate("head")
    trainer = fit(model, calibrate)
    trainer.fit_loop.max_epochs = max_epochs
    trainer.fit(model, loader(TRAIN), loader(VAL))
    assert_belongs_to(calibrate, model)


def test_a_diverged_model_is_named_as_the_cause():
    with pytest.raises(ValueError, match="diverged"):
        fit(PlainModule(lr=1e30), it.Calibrate("head"))


class OwnSampler:
    """Draws as torchsampler does, or evens the classes out with no row repeated."""

    def __init__(self, repeats):
        self.repeats = repeats

    def __len__(self):
        return 430 if self.repeats else 60

    def __iter__(self):
        y = VAL[1]
        if self.repeats:
            return iter(torch.multinomial(1 / y.bincount()[y], 430, True).tolist())
        return iter([*(y == 0).nonzero()[:30, 0].tolist(), *y.nonzero()[:, 0].tolist()])


class OwnBatches(OwnSampler):
    def __iter__(self):
        yield list(super().__iter__())


@pytest.mark.parametrize("repeats", [False, True])
def test_any_sampler_that_changes_the_validation_mix_is_refused(repeats):
    batched = DataLoader(TensorDataset(*VAL), batch_sampler=OwnBatches(repeats))
    for val in (loader(VAL, sampler=OwnSampler(repeats)), batched):
        with pytest.raises(ValueError, match=r"Own.*class 1 [45]\d% of its rows"):
            fit(PlainModule(), it.Calibrate("head"), val=val)
    fit(
        PlainModule(),
        it.Calibrate("head", prior=0.07),
        val=loader(VAL, sampler=OwnSampler(repeats)),
    )


def test_a_batch_sampler_or_a_subset_that_changes_a_rare_mix_is_refused():
    class Balanced(BatchSampler):
        def __iter__(self):
            return iter(OwnBatches(repeats=True))

    x, y = blobs([100_000, 190])
    kept = ((y == 1) | (torch.rand(len(y)) < 0.1)).nonzero()[:, 0]
    batches = Balanced(SequentialSampler(VAL[1]), 64, False)
    for val in (
        DataLoader(TensorDataset(*VAL), batch_sampler=batches),
        loader((x, y), sampler=SubsetRandomSampler(kept)),
    ):
        with pytest.raises(ValueError, match="not real life's"):
            fit(PlainModule(), it.Calibrate("head"), val=val)


@pytest.mark.parametrize(
    "val",
    [
        loader(VAL, shuffle=True),
        loader(VAL, sampler=SubsetRandomSampler(range(200))),
        loader(VAL, sampler=RandomSampler(VAL[1], replacement=True, num_samples=5000)),
        DataLoader(TensorDataset(*VAL), batch_sampler=np.array_split(np.arange(300), 4)),
        DataLoader(TensorDataset(*VAL), batch_sampler=torch.arange(430).split(100)),
        DataLoader(TensorDataset(*VAL), None, sampler=BatchSampler(range(300), 64, False)),
        *(
            DataLoader(dict(zip(keys, TensorDataset(*VAL), strict=True)), 64, sampler=keys)
            for keys in ([f"id{i}" for i in range(430)], list(range(1000, 1430)))
        ),
    ],
)
def test_a_sampler_that_keeps_the_mix_will_do(val):
    calibrate = it.Calibrate("head")
    fit(PlainModule(), calibrate, val=val)
    assert calibrate.calibrator.prior[1].item() == near(0.07, abs=0.03)


@pytest.mark.parametrize(
    ("head", "shape", "axis", "options"),
    [
        (nn.Identity, (50, 1, 3), 1, {}),
        (nn.Identity, (50, 3, 3), 1, {}),
        (nn.Identity, (50, 3), -1, {}),
        (nn.Identity, (50, 3), 1, {"class_axis": 1}),
        (nn.Identity, (50, 4, 5), -1, {}),
        (partial(nn.Conv1d, 3, 3, 1), (50, 3), 1, {}),
        (partial(nn.Linear, 3, 3), (50, 3, 3), -1, {}),
        (lambda: nn.Sequential(nn.Identity(), nn.Linear(3, 3)), (50, 3, 3), -1, {}),
    ],
)
def test_the_class_axis_follows_the_head_and_not_the_sizes(head, shape, axis, options):
    class Perfect(PlainModule):
        def forward(self, x):
            return self.head(x)

        def training_step(self, batch):
            return self(batch[0]).sum() * 0 + self.encoder[0].bias.sum()

    y, model = torch.randint(3, shape), Perfect(lr=0)
    x, model.head = 5.0 * nn.functional.one_hot(y).movedim(-1, axis), head()
    for weight in list(model.head.parameters())[:1]:
        weight.data = torch.eye(3).view_as(weight)
    trainer = fit(model, it.Calibrate("head", **options), train=(x, y), val=(x, y))
    assert trainer.callback_metrics["val/ap"] == 1


def test_a_head_that_gives_probabilities_is_refused():
    class Squashing(nn.Linear):
        def forward(self, rows):
            return super().forward(rows).softmax(1)

    for head in (Squashing(16, 2), nn.Sequential(nn.Linear(16, 1), nn.Sigmoid())):
        model = PlainModule()
        model.head = head
        with pytest.raises(ValueError, match=r"Pass head= with the \w+ before"):
            fit(model, it.Calibrate("head"))


def test_weights_that_change_after_lightning_has_left_the_gpu(device):
    model, calibrate = PlainModule(), it.Calibrate()
    averaging = StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None)
    fit(model, calibrate, averaging, max_epochs=3, accelerator=device.type, devices=1)
    assert_belongs_to(calibrate, model)


class Exploding:
    def __reduce__(self):
        return pytest.fail, ("The checkpoint ran code.",)


@pytest.mark.parametrize("url", ["memory://run/last.ckpt", "last[1].ckpt"])
def test_a_checkpoint_is_read_at_any_url_whatever_its_hyperparameters(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, calibrate = PlainModule(), it.Calibrate("head", COSTS)
    trainer = fit(model, calibrate)
    model.hparams.update(folder=tmp_path, rate=np.float64(1), odd=Exploding(), more=Namespace(a=1))
    model.hparams.update(sizes=defaultdict(list, a=[1]), array=np.ones(2), kind=HTTPStatus.OK)
    trainer.save_checkpoint(url)
    restored = it.Calibrate.from_checkpoint(url)
    assert restored.costs == COSTS
    assert_belongs_to(restored, model)


@pytest.mark.parametrize("head", ["head", None])
@pytest.mark.parametrize("before_head", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_checkpoint_may_be_saved_within_a_validation_step(tmp_path, head, before_head, workers):
    class Signalled(PlainModule):
        def validation_step(self, batch, batch_idx):
            for saves in (before_head, None, not before_head):
                if saves is None:
                    self(batch[0])
                elif saves and batch_idx == 2 and self.global_step == 10:
                    self.trainer.save_checkpoint(tmp_path / "signal.ckpt")

    model, calibrate = Signalled(), it.Calibrate(head)
    val = loader(VAL, num_workers=workers, persistent_workers=bool(workers))
    fit(model, calibrate, val=val, max_epochs=1)
    assert calibrate.held_out.labels.equal(VAL[1])
    assert_belongs_to(calibrate, model)
    assert_belongs_to(it.Calibrate.from_checkpoint(tmp_path / "signal.ckpt"), model)
    assert "forward" not in vars(model.head)
