"""A refit helps a head that lags, and harms no other."""

import copy

import pytest
import torch
from lightning.pytorch import callbacks
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import imbtrain as it
from tests.embedding.support import Module, fit, recalls, weights
from tests.support import PlainModule

CLASSES, WIDTH = 20, 24
CENTRES = 0.7 * torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(7))


def rows_of(sizes, seed):
    generator, y = torch.Generator().manual_seed(seed), torch.repeat_interleave(sizes)
    y = y[torch.randperm(len(y), generator=generator)]
    return CENTRES[y] + torch.randn(len(y), WIDTH, generator=generator), y


def long_tail(largest):
    return rows_of((largest * 0.02 ** torch.linspace(0, 1, CLASSES)).long(), seed=1)


class Probe(PlainModule):
    def __init__(self, lr, bias=True):
        torch.manual_seed(0)
        super().__init__(lr=lr)
        self.encoder, self.head = None, nn.Linear(WIDTH, CLASSES, bias)

    def forward(self, x):
        return self.head(x)


def train(module, callback, largest=250, batch_size=16, steps=200, **options):
    data = it.DataLoader(TensorDataset(*long_tail(largest)), batch_size, shuffle=True)
    return fit(callback, module, data, steps, **options)


def accuracy(predict):
    x, y = rows_of(torch.full((CLASSES,), 300), seed=2)
    return (torch.as_tensor(predict(x)).argmax(1) == y).float().mean().item()


@pytest.fixture(scope="module")
def converged():
    model = LogisticRegression(class_weight="balanced", C=0.1).fit(*long_tail(250))
    return accuracy(model.decision_function)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("lr", [1e-5, 1e-3, 1e-2])
def test_at_any_learning_rate_the_head_is_as_good_as_a_converged_one(lr, bias, converged):
    assert accuracy(train(Probe(lr, bias), it.EmbeddingSMOTE())) > converged - 0.02


def test_a_checkpoint_taken_midway_has_a_good_head(tmp_path, converged):
    saver = callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=150)
    train(Probe(1e-5), [it.EmbeddingSMOTE(), saver], enable_checkpointing=True)
    module = Probe(0)
    module.load_state_dict(torch.load(tmp_path / "step=150.ckpt")["state_dict"])
    assert accuracy(module) > converged - 0.05  # some rare rows are yet to be banked


@pytest.mark.parametrize("steps", [5, 20, 70])
def test_a_head_that_is_already_the_best_stays_so(steps):
    module = Probe(1e-5)
    module.head.load_state_dict({"weight": CENTRES, "bias": -CENTRES.square().sum(1) / 2})
    best = accuracy(module)
    assert accuracy(train(module, it.EmbeddingSMOTE(), steps=steps)) > best - 0.01


def test_with_ample_data_it_does_as_well_as_the_offset_alone():
    options = {"largest": 25_000, "batch_size": 512, "steps": 400}
    refitted, alone = (
        accuracy(train(Probe(2e-2), it.EmbeddingSMOTE(weight=w), **options)) for w in (0.25, 0)
    )
    assert refitted > alone - 0.005


def test_a_head_of_several_layers_has_its_last_one_refitted(converged):
    module = Probe(1e-6)
    hidden = nn.Linear(WIDTH, 64)
    module.head = nn.Sequential(hidden, nn.Dropout(0.1), nn.Linear(64, CLASSES))
    before = hidden.weight.clone()
    assert accuracy(train(module, it.EmbeddingSMOTE("head")).eval()) > converged - 0.05
    torch.testing.assert_close(hidden.weight, before, atol=1e-3, rtol=0)


def frozen(module):
    module.head.requires_grad_(False)


def left_out_of_the_optimiser(module):
    module.configure_optimizers = lambda: torch.optim.SGD(module.encoder.parameters(), 0.1)


def tied_to_an_idle_layer(module):
    module.lr, module.table = 0, nn.Embedding(2, 16)
    module.table.weight = module.head.weight


def parametrised(module):
    module.lr = 0
    nn.utils.parametrizations.weight_norm(module.head)


@pytest.mark.parametrize(
    "change", [frozen, left_out_of_the_optimiser, tied_to_an_idle_layer, parametrised]
)
def test_weights_that_are_not_the_heads_to_change_are_never_written_to(change):
    module, callback = Module(), it.EmbeddingSMOTE("head")
    change(module)
    before = weights(module.head)
    fit(callback, module)
    assert torch.equal(weights(module.head), before)
    assert callback.stats()["synthetic_rows"].sum() == 19 * 64


def test_a_plain_loop_sees_that_the_encoder_uses_the_heads_weights():
    table, head = nn.Embedding(4, 8), nn.Linear(8, 4)
    head.weight, before = table.weight, table.weight.clone()
    criterion, y = it.EmbeddingLoss(head), torch.arange(4).repeat(8)
    for _ in range(9):
        criterion(table(y), y.roll(1))
    criterion.finish()
    assert torch.equal(table.weight, before)


@pytest.mark.parametrize("only", [{"refit": False}, {"weight": 0}], ids=str)
def test_with_no_refit_only_the_optimiser_moves_the_head(only):
    assert torch.equal(weights(fit(it.EmbeddingSMOTE(**only), Module(lr=0))), weights(Module()))


def test_a_weight_of_0_is_logit_adjustment():
    def adjusted(logits, y):
        return F.cross_entropy(logits + torch.tensor([19.0, 1]).log(), y)

    ours = fit(it.EmbeddingSMOTE(weight=0), Module(lr=1e-3), steps=300)
    theirs = fit([], Module(2, adjusted, lr=1e-3), steps=300)
    torch.testing.assert_close(recalls(ours), recalls(theirs), atol=0.03, rtol=0)


@pytest.mark.parametrize("kind", ["EMA", "SWA"])
def test_averaged_weights_have_a_good_head(kind, converged):
    if kind == "SWA":
        averaging = callbacks.StochasticWeightAveraging(1e-5, swa_epoch_start=3)
    elif hasattr(callbacks, "WeightAveraging"):
        averaging = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.95))
    else:
        pytest.skip("this Lightning has no WeightAveraging")
    module = train(Probe(1e-5), [averaging, it.EmbeddingSMOTE()], steps=-1, max_epochs=5)
    assert accuracy(module) > converged - 0.03


def test_calibration_fits_the_head_that_training_ends_with():
    module, calibrate = Probe(1e-5), it.Calibrate()
    data = it.DataLoader(TensorDataset(*long_tail(250)), 16, shuffle=True)
    x, y = rows_of(long_tail(500)[1].bincount(), seed=3)
    module.val_dataloader = lambda: it.DataLoader(TensorDataset(x, y), 256)
    fit([calibrate, it.EmbeddingSMOTE()], module, data, steps=-1, max_epochs=1)
    kept = copy.deepcopy(calibrate.probabilities(module(x).detach()))
    module.trainer.validate(module, verbose=False)
    torch.testing.assert_close(kept, calibrate.probabilities(module(x).detach()))
    torch.testing.assert_close(kept.mean(0).float(), y.bincount() / len(y), atol=0.005, rtol=0)
