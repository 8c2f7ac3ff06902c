"""Refreshing and resuming inside a real Trainer."""

import pytest
import pytorch_lightning
import torch
from lightning import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from torch.utils import data

import imbtrain as it
from tests.samplers.cases import BUILDERS, ROWS, Recorder, RowByRow, X, Y, dataset_for
from tests.support import PlainModule, quiet_trainer


def fit(name, *, saver=None, resume=None, workers=0, validate=True, kind=it.DataLoader, **options):
    sampler, model = BUILDERS[name](seed=0), Recorder()
    dataset = dataset_for(sampler, RowByRow() if workers else ROWS)
    callbacks = [saver] if saver else []
    if name != "under":
        callbacks.append(it.RefreshSampler(2))
    quiet_trainer(callbacks=callbacks, enable_checkpointing=bool(saver), **options).fit(
        model,
        kind(dataset, -(-len(sampler) // 3), sampler=sampler, num_workers=workers),
        it.DataLoader(ROWS, 400) if validate else None,
        ckpt_path=resume,
    )
    return model


def assert_resumes(folder, name, when, pattern="*", **options):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
    unbroken = fit(name, saver=saver, **options)
    paths = sorted(folder.glob(pattern))
    assert paths
    for path in paths:
        assert fit(name, resume=path, **options).weights().equal(unbroken.weights()), path.name


WHEN = {
    "each step": {"every_n_train_steps": 1},
    "epoch end": {"save_on_train_epoch_end": True},
    "validation end": {"save_on_train_epoch_end": False},
}


@pytest.mark.parametrize("end", [{"max_epochs": 4}, {"max_steps": 11}], ids=str)
@pytest.mark.parametrize(
    ("when", "validate"),
    [*((when, True) for when in WHEN), ("each step", False), ("epoch end", False)],
)
def test_every_checkpoint_resumes_to_the_same_weights(tmp_path, when, end, validate):
    assert_resumes(tmp_path, "hard", WHEN[when], "step=[3-9].*", validate=validate, **end)


@pytest.mark.parametrize("name", ["under", "hard", "cluster+smote"])
def test_resuming_with_workers(tmp_path, name):
    assert_resumes(tmp_path, name, WHEN["each step"], "step=[67].*", workers=2, max_epochs=3)


def test_resuming_epochs_that_are_cut_short(tmp_path):
    options = {"max_epochs": 4, "limit_train_batches": 2}
    assert_resumes(tmp_path, "under", WHEN["each step"], "step=[3-6].*", **options)


def test_a_loader_without_a_sampler_resumes_too(tmp_path):
    def run(resume=None, *callbacks):
        trainer = quiet_trainer(
            max_epochs=2, callbacks=[*callbacks], enable_checkpointing=not resume
        )
        trainer.fit(model := Recorder(), it.DataLoader(ROWS, 128), ckpt_path=resume)
        return model.weights()

    unbroken = run(None, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **WHEN["each step"]))
    assert all(run(tmp_path / f"step={step}.ckpt").equal(unbroken) for step in (2, 3, 4))


def test_torchs_loader_resumes_between_epochs(tmp_path):
    assert_resumes(tmp_path, "hard", WHEN["epoch end"], max_epochs=4, kind=data.DataLoader)


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("stop", [4, 6])
def test_a_run_that_reached_max_steps_can_be_extended(tmp_path, stop, validate):
    fit("hard", saver=ModelCheckpoint(tmp_path, "end"), max_steps=stop, validate=validate)
    extended = fit("hard", resume=tmp_path / "end.ckpt", max_steps=14, validate=validate)
    assert extended.weights().equal(fit("hard", max_steps=14, validate=validate).weights())


def frozen_fit(sampler, model, epochs=3, callbacks=(), rows=ROWS, **options):
    model.lr = 0.0
    trainer = quiet_trainer(
        max_epochs=epochs, callbacks=[it.RefreshSampler(), *callbacks], **options
    )
    trainer.fit(model, data.DataLoader(dataset_for(sampler, rows), 64, sampler=sampler))


def test_refreshed_scores_are_the_probability_of_the_wrong_classes():
    sampler, twin = (it.HardNegativeSampler(Y, 0.5, seed=0) for _ in range(2))
    frozen_fit(sampler, model := Recorder())
    twin.update(1 - model(X).softmax(1)[range(len(Y)), Y])
    torch.testing.assert_close(sampler.state_dict()["learnt"], twin.state_dict()["learnt"])
    assert sampler.before_draw is None
    assert model.training


def test_a_single_logit_scores_negatives_by_its_sigmoid():
    y = (Y == 1).long()
    sampler, model = it.HardNegativeSampler(y), PlainModule(outputs=1)
    frozen_fit(sampler, model, rows=data.TensorDataset(X, y))
    scores = sampler.state_dict()["learnt"][0]["scores"]
    torch.testing.assert_close(scores, model(X[y == 0]).sigmoid()[:, 0].detach())


@pytest.mark.parametrize("kind", [it.SMOTESampler, it.ADASYNSampler, it.ClusterSampler])
def test_refreshed_embeddings_are_those_of_embed(kind):
    sampler = kind(X, Y, 0.5, seed=0)
    frozen_fit(sampler, model := Recorder(), epochs=2)
    twin = kind(*it.embed(model, data.DataLoader(ROWS, 256)).tensors, 0.5, seed=0)
    twin.set_epoch(sampler.epoch)
    assert list(sampler) == list(twin)


def test_smote_reads_only_the_rare_rows():
    model, read = Recorder(), []
    model.head.register_forward_hook(
        lambda m, x, out: None if m.training else read.append(len(out))
    )
    frozen_fit(BUILDERS["smote"](), model, epochs=2)
    assert read == [23 + 60] * 2  # the first batch also shows which layer is the head


@pytest.mark.parametrize("bar", [RichProgressBar, TQDMProgressBar])
def test_refreshing_works_under_either_progress_bar(bar):
    sampler = it.HardNegativeSampler(Y)
    frozen_fit(sampler, Recorder(), callbacks=[bar()], enable_progress_bar=True)
    assert sampler.state_dict()["learnt"][0]


def test_a_rebuilt_loader_keeps_what_was_learnt():
    class Rebuilding(Recorder):
        def train_dataloader(self):
            sampler = it.HardNegativeSampler(Y, seed=0)
            return it.DataLoader(sampler.wrap(ROWS), 32, sampler=sampler)

    once, often = Rebuilding(), Rebuilding()
    for model, period in ((once, 0), (often, 1)):
        quiet_trainer(
            max_epochs=4, callbacks=[it.RefreshSampler(2)], reload_dataloaders_every_n_epochs=period
        ).fit(model)
    assert often.weights().equal(once.weights())


def test_the_callback_suits_both_lightning_packages():
    assert isinstance(it.RefreshSampler(), pytorch_lightning.Callback)


def test_a_wrong_sampler_or_dataset_is_refused():
    with pytest.raises(ValueError, match="found 0 samplers"):
        frozen_fit(BUILDERS["under"](), Recorder())
    with pytest.raises(ValueError, match="built on 383 rows"):
        frozen_fit(BUILDERS["cluster"](), Recorder(), rows=ROWS + ROWS)


class Streamed(Recorder):
    """Builds its loader with no seed, as most people do."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        if self.kind == "sampler":
            return it.DataLoader(ROWS, 40, sampler=it.UnderSampler(Y, 0.5))
        stream = it.BalancedStream(list(ROWS), 0.5, buffer_size=100)
        return it.DataLoader(stream, 40, num_workers=self.kind == "workers")


@pytest.mark.parametrize("end", [{"max_epochs": 4}, {"max_steps": 11}], ids=str)
@pytest.mark.parametrize(
    ("kind", "when", "reloads"),
    [
        *((kind, when, 0) for kind in ("stream", "sampler") for when in WHEN),
        *(
            (kind, when, 1)
            for kind in ("stream", "sampler")
            for when in ("each step", "validation end")
        ),
        ("workers", "each step", 0),
    ],
)
def test_streams_and_unseeded_loaders_resume_with_the_same_batches(
    tmp_path, kind, when, reloads, end
):
    def batches(resume, *callbacks):
        torch.manual_seed(0)
        torch.rand(0 if resume is None else 5)  # the global generator is elsewhere by now
        quiet_trainer(
            callbacks=[*callbacks],
            enable_checkpointing=not resume,
            reload_dataloaders_every_n_epochs=reloads,
            **end,
        ).fit(model := Streamed(kind), val_dataloaders=it.DataLoader(ROWS, 400), ckpt_path=resume)
        return model.batches

    unbroken = batches(None, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **WHEN[when]))
    assert not unbroken[0].equal(unbroken[3])
    paths = sorted(tmp_path.glob("step=[2-7].*"))
    assert paths
    for path in paths:
        torch.testing.assert_close(batches(path), unbroken[int(path.stem[5:]) :], msg=path.name)


@pytest.mark.parametrize("name", it.callbacks.__all__)
def test_fabric_refuses_a_callback_that_it_would_never_call(name):
    with pytest.raises(TypeError, match=r"needs a Lightning Trainer.*In your own loop"):
        Fabric(accelerator="cpu", callbacks=[getattr(it, name)()]).setup(Recorder())
