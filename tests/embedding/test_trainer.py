"""The callbacks under the Trainer's features."""

import copy
import csv
import pickle
from functools import partial

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import imbtrain as it
from imbtrain import EmbeddingLoss
from imbtrain.callbacks.embedding import EmbeddingADASYN, EmbeddingMixup, EmbeddingSMOTE
from tests.embedding.support import METHODS, Module, fit, loader, weights
from tests.support import PlainModule, quiet_trainer, torchrun


def everything(head="head", refit=True):
    return EmbeddingADASYN(head, clean="tomek", guard=True, metric="cosine", refit=refit)


def adjusted(logits, y):
    return F.cross_entropy(logits + torch.tensor([0, -1.0], device=y.device), y)


def adjusted_evenly(logits, y):
    return F.cross_entropy(logits + torch.linspace(0, -1, logits.shape[1]), y)


@pytest.mark.parametrize("make", [everything, partial(EmbeddingMixup, refit=False)])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true", "16-mixed"])
def test_precisions(make, precision, device):
    if precision == "64-true" and device.type == "mps":
        precision = "32-true"  # the widest that it has
    if precision == "16-mixed" and device.type == "cpu":
        precision = L.pytorch.plugins.MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu"))
    options = {"precision" if isinstance(precision, str) else "plugins": precision}
    callback = make()
    module = fit(callback, steps=33, accelerator=device.type, devices=1, **options)
    assert weights(module).isfinite().all()
    assert callback.stats()["offset"].diff().item() == pytest.approx(-2.94, abs=0.15)
    assert callback._criterion.oversampler.mix.scale.item() == pytest.approx(1, abs=0.05)


def test_a_losss_offset_is_read_under_autocast():
    callback = EmbeddingSMOTE("head")
    fit(callback, Module(2, adjusted), steps=64, precision="bf16-mixed")
    assert callback.stats()["offset"].diff().item() == pytest.approx(-1.94, abs=0.1)


def test_accumulation_and_clipping_cover_the_synthetic_loss():
    class Recording(Module):
        def configure_optimizers(self):
            self.grads = []
            return torch.optim.SGD(self.parameters(), 0.0)

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            self.grads.append(torch.cat([p.grad.flatten() for p in self.parameters()]))

    single = torch.stack(fit(EmbeddingSMOTE(refit=False), Recording()).grads).view(5, 4, -1).mean(1)
    options = {"accumulate_grad_batches": 4, "gradient_clip_val": 0.01}
    clipped = torch.stack(fit(EmbeddingSMOTE(refit=False), Recording(), steps=5, **options).grads)
    torch.testing.assert_close(clipped, 0.01 * F.normalize(single))


def test_an_optimiser_that_repeats_the_step():
    class Searching(Module):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    callback = EmbeddingSMOTE(refit=False)
    fit(callback, Searching(), steps=5)
    assert callback.stats()["synthetic_rows"].sum() == 4 * 64


@pytest.mark.parametrize("whole", [True, False])
def test_compiled_modules_train_alike_without_recompiling(whole):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Direct(Module):
        # torch 2.8 recompiles at any graph break that falls within a call of a bound method.
        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

    torch.compiler.reset()
    module = Direct()
    if whole:
        compiled = torch.compile(module, backend=backend)
    else:
        compiled, module.forward = module, torch.compile(module.forward, backend=backend)
    compiled(loader().dataset[:64][0])  # compiled before the callback came
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        fit(EmbeddingSMOTE("head"), compiled)
    assert 1 < len(graphs) < 8
    torch.testing.assert_close(weights(module), weights(fit(EmbeddingSMOTE("head"))))


def test_the_learning_rate_finder_leaves_the_callback_fresh(tmp_path):
    callback = EmbeddingSMOTE("head", refit=False)
    finder = LearningRateFinder(num_training_steps=20, max_lr=0.1)
    fit([callback, finder], default_root_dir=tmp_path)
    assert callback.stats()["synthetic_rows"].sum() == 19 * 64


def test_the_other_import_path():
    class Legacy(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.head, self.lr = *Module().children(), 1e-2

        forward, loss = PlainModule.forward, PlainModule.loss
        training_step = PlainModule.training_step
        configure_optimizers = PlainModule.configure_optimizers

    legacy = fit(EmbeddingSMOTE(), Legacy(), trainer_class=pytorch_lightning.Trainer)
    assert torch.equal(weights(legacy), weights(fit(EmbeddingSMOTE())))


@pytest.mark.parametrize("make", [*METHODS, everything, partial(everything, refit=False)])
@pytest.mark.parametrize("stop", [5, 25])
def test_a_resumed_run_equals_an_unbroken_one(make, stop, tmp_path):
    data, unbroken, resumed = loader((290, 30)), make(), make()
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    epochs = {"steps": -1, "max_epochs": 8}
    expected = Module(2, adjusted)
    fit([unbroken, saver], expected, data, enable_checkpointing=True, **epochs)
    path, module = tmp_path / f"epoch={stop // 5 - 1}.ckpt", Module(2, adjusted)
    torch.load(path, weights_only=True)
    torch.manual_seed(99)
    fit(resumed, module, data, ckpt_path=path, **epochs)
    assert torch.equal(weights(module), weights(expected))
    torch.testing.assert_close(resumed.stats(), unbroken.stats())


def test_a_callback_starts_afresh_in_a_new_run_and_follows_its_seed():
    callback = EmbeddingSMOTE(seed=1)
    first, again, other = (weights(fit(c)) for c in (callback, callback, EmbeddingSMOTE(seed=2)))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("ending", ["finishes", "raises", "skips"])
def test_the_module_keeps_no_trace(ending):
    class Ending(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if ending == "skips" and batch_idx == 3 else None

        def loss(self, logits, y):
            if ending == "raises" and self.global_step == 3:
                raise ZeroDivisionError
            return super().loss(logits, y)

        def on_train_epoch_end(self):
            assert "training_step" not in vars(self)

    module, callback = Ending(), EmbeddingSMOTE()
    before = set(vars(module.head)), set(module.state_dict())
    if ending == "raises":
        with pytest.raises(ZeroDivisionError):
            fit(callback, module)
    else:
        fit(callback, module)
    assert (set(vars(module.head)), set(module.state_dict())) == before
    assert "training_step" not in vars(module)
    assert not module.head._forward_hooks
    pickle.dumps(copy.deepcopy(module.head))


def test_validation_sees_no_offset_and_calibration_undoes_the_mix():
    torch.manual_seed(0)
    module, calibrate, data = PlainModule(lr=3e-3), it.Calibrate("head"), loader()
    quiet_trainer(callbacks=[EmbeddingSMOTE("head"), calibrate], max_epochs=4).fit(
        module, data, data
    )
    logits = module(data.dataset.tensors[0]).detach()
    assert logits.softmax(1)[:, 1].mean() > 0.2
    assert calibrate.probabilities(logits)[:, 1].mean() == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("make", [everything, partial(EmbeddingSMOTE, clean="enn"), *METHODS[-2:]])
@pytest.mark.parametrize(
    ("refit", "criterion"), [(True, None), (False, None), (True, adjusted_evenly)]
)
def test_steps_never_wait_on_the_host_and_do_not_loop_over_classes(make, refit, criterion):
    class Counter(TorchDispatchMode, L.Callback):
        """Sees the operators of the steps between two updates of the bank."""

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 17:
                self.ops = []
                self.__enter__()

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 31:
                self.__exit__(None, None, None)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            masked = "index" in op.__name__ and isinstance(args[1], list | tuple)
            masked = masked and any(i is not None and i.dtype == torch.bool for i in args[1])
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
            self.ops.append((op, masked or (waits and op is not torch.ops.aten.index.Tensor)))
            return op(*args, **kwargs or {})

    class Plain(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    counts = []
    for classes, size in [(30, 32), (300, 64)]:
        counter, batches = Counter(), list(loader([1200 // classes] * classes, size))[:17]
        fit(
            [counter, make(head="head", refit=refit)],
            Plain(classes, criterion),
            DataLoader(batches * 2, None),
            steps=32,
        )
        assert not [op for op, waits in counter.ops if waits]
        counts.append(len(counter.ops))
    assert counts[0] == counts[1]


def test_figures_are_logged(tmp_path):
    callback, logger = (
        EmbeddingSMOTE("head", clean="enn", refit=False, bank_size=32),
        CSVLogger(tmp_path),
    )
    module = fit(callback, logger=logger, log_every_n_steps=10)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        first, *_, last = csv.DictReader(file)
    last = {key.removeprefix("embedding/head/"): float(value) for key, value in last.items()}
    assert first["step"] == "9"
    assert last["synthetic_rows"] == last["synthetic_rows_0"] + last["synthetic_rows_1"]
    assert last["synthetic_rows"] + last["cleaned_rows"] == 19 * 64
    assert last["cleaned_rows"] > 0
    assert last["bank_fill"] == 1
    assert 0 <= last["bank_age"] <= 16
    assert module.trainer.callback_metrics["embedding/head/bank_fill"] == 1


@pytest.mark.parametrize("method", [EmbeddingSMOTE, EmbeddingMixup])
def test_the_plot_shows_real_and_synthetic_rows(method):
    from matplotlib.figure import Figure

    callback = method(rows=50, bank_size=32)
    with pytest.raises(ValueError, match=r"Call trainer\.fit first"):
        callback.plot()
    fit(callback)
    _, ax = callback.plot(ax=Figure().subplots())
    sizes = [len(points.get_offsets()) for points in ax.collections]
    assert sizes[::2] == [32, 32]
    assert sum(sizes[1::2]) == 50


def test_an_empty_bank_cannot_be_plotted():
    criterion = EmbeddingLoss(torch.nn.Linear(8, 2))
    criterion(torch.randn(4, 8), torch.tensor([0, 0, 0, 1]))
    with pytest.raises(ValueError, match="too few rows"):
        criterion.plot()


def test_two_processes_of_which_one_sees_no_rare_row(tmp_path):
    torchrun("tests.embedding.two_ranks", tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert torch.equal(first["weights"], second["weights"])
    assert torch.equal(first["offset"], second["offset"])
    assert first["offset"].diff().item() == pytest.approx(-2.94, abs=0.05)
    assert first["bank_fill"][1] == 0 < first["synthetic_rows"][1]
    assert first["refits"] == second["refits"] > 0
    assert torch.equal(first["resumed"], first["weights"])
    for own, other in zip(first["loops"], second["loops"], strict=True):
        assert torch.equal(own["weights"], other["weights"])
        assert own["recalls"].min() > 0.6
    assert "heads differ" in first["around DDP"]


def test_a_copy_that_is_taken_within_a_step_stands_on_its_own():
    class Copying(Module):
        def training_step(self, batch):
            if self.global_step == 5:
                copies.extend([copy.deepcopy(self.head), pickle.loads(pickle.dumps(self.head))])
            return self.loss(self(batch[0]), batch[1])

    copies, rows = [], torch.randn(3, 16)
    fit(EmbeddingSMOTE(), Copying())
    for head in (*copies, pickle.loads(pickle.dumps(copies[0]))):
        assert torch.equal(head(rows), F.linear(rows, head.weight, head.bias))


@pytest.mark.parametrize(
    "length", [{"steps": 30}, {"steps": -1, "max_epochs": 2, "limit_train_batches": 11}]
)
def test_the_last_checkpoint_has_the_last_refit(length, tmp_path):
    saver = ModelCheckpoint(tmp_path)
    module = fit([EmbeddingSMOTE(), saver], enable_checkpointing=True, **length)
    torch.testing.assert_close(torch.load(saver.best_model_path)["state_dict"], module.state_dict())
