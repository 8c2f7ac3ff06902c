"""What every ensemble promises."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load, save
from scipy.sparse import csr_array
from sklearn.metrics import average_precision_score

from imbtrain import ensembles
from imbtrain.ensembles import AdaOUBoost, Bagging, RUSBoost, Stacking, TableModel
from imbtrain.models import MLP
from tests.support import blobs


def build(name, features=6, classes=2, dropout=0.0, **options):
    options = {"seed": 0, "steps": 60} | options
    if name == "TableModel":
        return TableModel(features, classes, **{"folds": 4} | options)
    if name == "EmbeddingHead":
        return ensembles.EmbeddingHead(features, classes, **{"folds": 4} | options)
    network = partial(MLP, features, classes, (16,), dropout)
    kind = {
        "Bagging": partial(Bagging, members=4),
        "SMOTE bagging": partial(Bagging, members=4, resample="smote"),
        "RUSBoost": partial(RUSBoost, rounds=2, folds=3),
        "AdaOUBoost": partial(AdaOUBoost, subsets=2, folds=3),
        "Stacking": partial(Stacking, folds=3, resample=("none", "under")),
    }[name]
    return kind(network, classes, **{"lr": 0.02} | options)


NAMES = [
    "TableModel",
    "EmbeddingHead",
    "Bagging",
    "SMOTE bagging",
    "RUSBoost",
    "AdaOUBoost",
    "Stacking",
]
each = pytest.mark.parametrize("name", NAMES)


def test_every_exported_ensemble_is_covered():
    exported = {getattr(ensembles, name) for name in ensembles.__all__} - {ensembles.Ensemble}
    kinds = {k for k in exported if isinstance(k, type) and issubclass(k, ensembles.Ensemble)}
    assert kinds == {type(build(name)) for name in NAMES}


def rare_events(rows, seed):
    """Rows, labels and true probabilities, with about 4% positives."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 6, generator=generator)
    truth = (1.5 * x[:, 0] - x[:, 1] - 4.5).sigmoid()
    return x, truth.bernoulli(generator=generator).long(), truth


@each
def test_the_averaged_model_ranks_well_and_is_calibrated(name):
    x, y, _ = rare_events(8000, 0)
    model = build(name, steps=100).fit(x, y)
    new, labels, truth = rare_events(10_000, 1)
    probs = model.predict_proba(new)[:, 1]
    best = average_precision_score(labels, truth)
    assert average_precision_score(labels, probs) > best - 0.04
    for rows in (probs >= 0, probs > 0.05, probs > 0.25):
        assert probs[rows].mean() == pytest.approx(truth[rows].mean().item(), rel=0.15)
    assert torch.equal(model.held_out.rows, torch.arange(8000))
    assert model.held_out.probs[:, 1].mean() == pytest.approx(y.float().mean().item(), rel=0.01)
    assert average_precision_score(y, model.held_out.probs[:, 1]) > best - 0.1


@each
def test_a_saved_state_and_a_pickle_predict_the_same(name):
    x, y = blobs([300, 40, 12], spread=2)
    model = build(name, classes=3).fit(x.numpy(), y.tolist())
    probs = model(x).exp()
    assert (probs.argmax(1) == y).float().mean() > 0.95
    assert torch.allclose(probs.sum(1), torch.ones(len(x)), atol=1e-5)
    fresh = build(name, classes=3, seed=1)
    fresh.load_state_dict(load(save(model.state_dict())))
    assert torch.equal(fresh(x), model(x))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    assert torch.allclose(model(x[:1]), model(x)[:1], atol=1e-4)
    assert model.predict_proba(x[:0]).shape == (0, 3)


@each
def test_a_fit_depends_on_its_seed_alone_and_leaves_no_trace(name, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    x, y = blobs([200, 20])
    before, state = x.clone(), torch.get_rng_state()
    model = build(name, dropout=0.2, steps=20)
    first = model.fit(x, y)(x)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(x, before)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")
    torch.rand(1)
    assert torch.equal(model.fit(x, y)(x), first)
    assert not torch.equal(build(name, dropout=0.2, steps=20, seed=1).fit(x, y)(x), first)


@each
def test_held_out_scores_cannot_use_what_a_group_shares(name):
    # Labels are random, but a group's rows are copies: only a leak could predict them.
    generator = torch.Generator().manual_seed(0)
    groups = torch.arange(200).repeat(5)
    width = 300 if name == "EmbeddingHead" else 30  # enough for it to memorise
    x, y = torch.randn(200, width, generator=generator)[groups], (groups < 40).long()
    leaky, sound = (
        build(name, width).fit(x, y, groups=given).held_out for given in (None, groups.numpy())
    )
    assert average_precision_score(y, leaky.probs[:, 1]) > 0.8
    assert average_precision_score(y, sound.probs[:, 1]) < 0.35


@each
def test_held_out_scores_never_come_from_the_future(name):
    # The latest rows follow a rule that no earlier row shows.
    x, y = blobs([900, 150], spread=3)
    times = np.random.default_rng(0).permutation(len(y))
    latest = torch.from_numpy(times >= 0.9 * len(y))
    y[latest], x[latest, 0] = 1 - y[latest], x[latest, 0] + 4
    rows, probs = build(name).fit(x, y, times=times).held_out
    assert times[rows].min() >= len(y) // 2 - 1
    assert (probs.argmax(1) == y[rows])[latest[rows]].float().mean() < 0.3


@each
def test_weights_undo_a_downsampled_log(name):
    x, y, truth = rare_events(20_000, 0)
    # Negatives are kept one time in ten where a feature of no use is high, and else one in two.
    rate = torch.where(y == 1, 1.0, torch.where(x[:, 5] > 0, 0.1, 0.5))
    kept = rate.bernoulli(generator=torch.Generator().manual_seed(0)).bool()
    model = build(name, steps=100).fit(x[kept], y[kept], weights=1 / rate[kept])
    probs = model.predict_proba(x[:8000])[:, 1]
    for rows in (x[:8000, 5] > 0, x[:8000, 5] <= 0):
        assert probs[rows].mean() == pytest.approx(truth[:8000][rows].mean().item(), rel=0.25)


@each
def test_sparse_rows_are_never_made_dense_whole(name, monkeypatch):
    rng = np.random.default_rng(0)
    y = (rng.random(1500) < 0.1).astype(int)
    words = np.c_[rng.integers(20, 2000, (1500, 8)), rng.integers(0, 10, 1500) + 10 * y]
    x = csr_array((np.ones(words.size), (np.arange(1500).repeat(9), words.ravel())), (1500, 2000))
    toarray = csr_array.toarray

    def only_a_part(matrix):
        assert matrix.shape[0] < 1200
        return toarray(matrix)

    monkeypatch.setattr(csr_array, "toarray", only_a_part)
    model = build(name, 2000, steps=40).fit(x[:1200], y[:1200])
    probs = model.predict_proba(x[1200:])
    assert average_precision_score(y[1200:], probs[:, 1]) > 0.6
    assert torch.allclose(probs, model(torch.tensor(x[1200:].toarray()).float()).exp())


@each
@pytest.mark.filterwarnings("ignore")
def test_classes_of_two_rows_one_row_and_none(name):
    x, y = blobs([60, 2, 0, 1], spread=3)
    probs = build(name, classes=5, steps=20).fit(x, y).predict_proba(x)
    assert probs.isfinite().all()
    assert probs[:, 0].mean() > 0.85
    assert probs[:, [2, 4]].mean() < 0.02


class Steps(Callback):
    def __init__(self, fail_at=None):
        self.taken, self.fail_at = 0, fail_at

    def on_train_batch_start(self, *_):
        self.taken += 1
        if self.taken == self.fail_at:
            raise InterruptedError


@pytest.mark.parametrize(
    ("name", "steps", "fail_at"),
    [("TableModel", None, 90), ("SMOTE bagging", 80, 50), ("RUSBoost", 50, 95)],
)
def test_an_interrupted_fit_continues_to_the_same_model(name, steps, fail_at, tmp_path):
    x, y = blobs([400, 40])
    make = partial(build, name, dropout=0.2, steps=steps)
    whole, rest, again, other = Steps(), Steps(), Steps(), Steps()
    unbroken = make().fit(x, y, trainer={"callbacks": [whole]})
    with pytest.raises(InterruptedError):
        make().fit(x, y, trainer={"callbacks": [Steps(fail_at)]}, checkpoints=tmp_path)
    for counter in (rest, again):
        resumed = make().fit(x, y, trainer={"callbacks": [counter]}, checkpoints=tmp_path)
        assert torch.equal(resumed(x), unbroken(x))
    assert 0 < rest.taken <= whole.taken - fail_at + 20
    assert again.taken == 0
    make().fit(x + 1, y, trainer={"callbacks": [other]}, checkpoints=tmp_path)
    assert other.taken > rest.taken


@each
def test_on_a_device(name, device):
    x, y = blobs([300, 40], spread=2)
    model = build(name).fit(x.to(device), y.to(device), trainer={"accelerator": device.type})
    assert (model.to(device)(x.to(device)).argmax(1).cpu() == y).float().mean() > 0.95


@pytest.mark.parametrize("name", ["TableModel", "Bagging"])
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16-mixed", "gradient_clip_val": 1.0},
        {"precision": "64-true", "accumulate_grad_batches": 3},
    ],
)
def test_trainer_options_pass_through(name, options):
    x, y = blobs([300, 40], spread=2)
    model = build(name, steps=None).fit(x, y, trainer=options | {"max_steps": 40})
    assert (model(x).argmax(1) == y).float().mean() > 0.95
    assert not torch.equal(model(x), build(name, steps=40).fit(x, y)(x))


X, Y = blobs([40, 10])


@pytest.mark.parametrize("name", ["TableModel", "Bagging"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.index_fill(0, torch.tensor(7), torch.nan)}, "x has NaN or infinity in row 7"),
        ({"x": csr_array(X.index_fill(0, torch.tensor(7), torch.inf))}, "infinity in row 7"),
        ({"x": X[:, 0]}, r"x has shape \(50,\)"),
        ({"y": Y[1:]}, "y has 49 entries for 50 rows"),
        ({"y": Y * 2}, "y holds 2"),
        ({"y": Y * 0}, "fewer than two classes"),
        ({"y": torch.arange(50) == 3}, "at least 2 rows"),
        ({"weights": Y}, "fewer than two classes with any weight"),
        ({"weights": Y - 1}, "weights"),
        ({"groups": [1, 2]}, r"groups has shape \(2,\) for 50 rows"),
        ({"groups": ["a", None] * 25}, r"groups\[1\] is missing"),
        ({"times": np.r_[np.arange(49), np.nan]}, r"times\[49\] is missing"),
        ({"times": np.array(["2020", "NaT"] * 25, "datetime64[D]")}, r"times\[1\] is missing"),
        ({"groups": Y}, "different groups"),
        ({"times": -Y}, "later half"),
    ],
)
def test_bad_data_is_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        build(name).fit(**{"x": X, "y": Y} | changes)


@each
def test_an_unfitted_model_refuses_to_predict(name):
    with pytest.raises(ValueError, match="not fitted"):
        build(name)(X)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("Bagging", {"members": 1}),
        ("Bagging", {"resample": "tomek"}),
        ("Bagging", {"ratio": 4}),
        ("Bagging", {"lr": 0}),
        ("RUSBoost", {"rounds": 0}),
        ("AdaOUBoost", {"ratios": ()}),
        ("Stacking", {"resample": ["tomek"]}),
        ("TableModel", {"folds": 1}),
        ("TableModel", {"steps": 0}),
    ],
)
def test_bad_settings_are_refused_at_once(name, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        build(name, **option)


@pytest.mark.parametrize("name", ["TableModel", "Bagging"])
def test_predict_proba_draws_no_noise_after_a_call_of_train(name):
    x, y, _ = rare_events(600, 0)
    model = build(name, dropout=0.5, steps=20).fit(x, y)
    probs = model.predict_proba(x)
    assert model.train().predict_proba(x).equal(probs)


def test_sparse_tensors_such_as_the_resamplers_give_count_as_sparse_matrices():
    x, y, _ = rare_events(600, 0)
    matrix, tensor = csr_array(x.relu().numpy()), x.relu().to_sparse()
    probs = [
        build("Bagging", steps=20).fit(rows, y).predict_proba(rows) for rows in (matrix, tensor)
    ]
    assert probs[0].equal(probs[1])


@pytest.mark.parametrize("form", [np.asarray, csr_array])
def test_the_table_models_trees_split_columns_in_tiny_units(form):
    x, y, _ = rare_events(600, 0)
    logits = []
    for rows in (x, x * torch.tensor([2.0**-30, 2.0**-90, 1, 1, 1, 1])):
        model = build("TableModel", steps=1).fit(form(rows.numpy()), y)
        logits.append(model.forest(rows))
    torch.testing.assert_close(*logits)


def test_a_single_way_or_amount_is_taken_or_clearly_refused():
    assert build("Stacking", resample="under").resample == ["under"]
    with pytest.raises(TypeError, match=r"ratios=0\.5"):
        build("AdaOUBoost", ratios=0.5)
