from functools import partial

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F
from torch.testing import assert_close

import imbtrain as it

both_forms = pytest.mark.parametrize("segments", [1, 8])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def rare_event(negatives, positives, gap=2.0):
    """Scores whose true log odds are the score plus log(positives / negatives)."""
    y = (torch.arange(negatives + positives) >= negatives).long()
    return gap * (torch.randn(len(y)) + gap * (y - 0.5)), y


def several_classes(rows=20_000):
    truth = 2 * torch.randn(rows, 4) + torch.tensor([3.0, 0, -1, -3])
    return truth, torch.multinomial(truth.softmax(1), 1)[:, 0]


def test_binary_fit_is_logistic_regression():
    z, y = rare_event(20_000, 1000)
    expected = LogisticRegression(C=1e9, tol=1e-8).fit(z[:, None], y).predict_proba(z[:, None])
    assert_close(it.Calibrator(2).fit(z, y)(z), torch.tensor(expected).float(), atol=2e-3, rtol=0)


def test_a_wild_logit_on_the_right_side_blurs_nothing():
    z, y = rare_event(20_000, 400)
    fitted = it.Calibrator(2).fit(z.index_fill(0, torch.tensor(0), -1e4), y)
    assert_close(fitted(z), it.Calibrator(2).fit(z, y)(z), atol=2e-3, rtol=0)


@both_forms
@pytest.mark.parametrize("positives", [5, 400])
@pytest.mark.parametrize(("row", "wild"), [(0, 1e4), (-1, -1e4), (0, 1e8)])
def test_a_wild_logit_on_the_wrong_side_is_one_more_error(segments, positives, row, wild):
    z, y = rare_event(5000, positives)
    spoilt = z.index_fill(0, torch.tensor(row), wild)
    probs = it.Calibrator(2, segments=segments).fit(spoilt, y)(z)[:, 1]
    clean = it.Calibrator(2).fit(z, y)(z)[:, 1]
    assert F.binary_cross_entropy(probs, y.float()) < 1.3 * F.binary_cross_entropy(clean, y.float())
    assert probs.sum() == pytest.approx(positives, rel=0.01, abs=1.5)


def test_a_wild_row_among_several_classes_is_one_more_error():
    truth, y = several_classes(3000)
    spoilt = truth.clone()
    spoilt[0, y[0]] = -1e5
    assert it.Calibrator(4).fit(spoilt, y).temperature == pytest.approx(1, rel=0.1)


def test_recovers_a_temperature_and_biases():
    truth, y = several_classes()
    logits = 3 * truth + torch.tensor([-9.0, 4, 0, 20])
    calibrator = it.Calibrator(4).fit(logits, y)
    assert calibrator.temperature == pytest.approx(3, rel=0.03)
    assert (calibrator(logits) - truth.softmax(1)).abs().mean() < 0.005


@pytest.mark.parametrize("seed", range(25))
def test_mean_probabilities_equal_the_rates(seed):
    torch.manual_seed(seed)
    classes = [2, 2, 3, 10, 60][seed % 5]
    y = torch.multinomial(torch.rand(classes) ** 4, 300, replacement=True)
    y, weights = torch.cat([y, torch.arange(classes)]), torch.rand(300 + classes) ** 3
    logits = torch.randn(len(y), classes) ** 3 + (20 * torch.rand(()) - 3) * torch.eye(classes)[y]
    logits = (logits + 5 * torch.randn(classes)) * 10 ** (6 * torch.rand(()) - 3)
    for segments in [1, 8] if classes == 2 else [1]:
        probs = it.Calibrator(classes, segments=segments).fit(logits, y, weights)(logits)
        assert_close(weights @ probs, y.bincount(weights), rtol=1e-3, atol=0)


@both_forms
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_five_separable_positives_leave_room_for_doubt(segments, scale):
    z, y = rare_event(5000, 5, gap=12)
    probs = it.Calibrator(2, segments=segments).fit(z * scale, y)(z * scale)[:, 1]
    assert 0.7 < probs[y == 1].mean() < 0.97
    assert 1e-5 < probs[y == 0].mean() < 1e-3


@both_forms
@pytest.mark.parametrize("scale", [0, -1])
def test_useless_logits_give_the_rate_and_keep_their_order(segments, scale):
    z, y = rare_event(980, 20)
    z = scale * z
    probs = it.Calibrator(2, segments=segments).fit(z, y)(z.sort().values)[:, 1]
    assert (probs.diff() >= -1e-8).all()
    assert_close(probs, torch.full_like(probs, 0.02), atol=2e-3, rtol=0)


@both_forms
def test_every_route_to_another_rate_agrees(segments):
    z, y = rare_event(20_000, 20_000)
    grid = torch.linspace(-2, 6, 9)
    truth = (grid + torch.tensor(0.01).logit()).sigmoid()
    routes = [
        it.Calibrator(2, segments=segments).fit(z, y, prior=0.01),
        it.Calibrator(2, segments=segments).fit(z, y, prior=[990, 10]),
        it.Calibrator(2, segments=segments).fit(z, y, weights=99 - 98 * y),
        it.Calibrator(2, segments=segments).fit(z, y).set_prior(0.01),
        it.Calibrator.from_priors([500, 500], 0.01),
    ]
    for calibrator in routes:
        assert_close(calibrator(grid)[:, 1], truth, rtol=0.2, atol=0)
        assert_close(calibrator.prior, torch.tensor([0.99, 0.01]))


@pytest.mark.parametrize("shift", [0, 12])
def test_an_absent_class_stays_possible_and_rare(shift):
    truth, y = several_classes(3000)
    logits, y = truth[y != 2] + shift * torch.eye(4)[2], y[y != 2]
    with pytest.warns(UserWarning, match=r"lack class \[2\]"):
        calibrator = it.Calibrator(4).fit(logits, y)
    expected = calibrator(logits).sum(0)
    assert 0.01 < expected[2] <= 0.5
    assert_close(expected, y.bincount().float(), atol=0.51, rtol=0)
    assert calibrator([[0.0, 0, 40, 0]]).argmax() == 2


@both_forms
def test_no_positives_at_all(segments):
    z = torch.randn(500)
    with pytest.warns(UserWarning, match="lack class"):
        probs = it.Calibrator(2, segments=segments).fit(z, torch.zeros(500))(z)[:, 1]
    assert probs.sum() == pytest.approx(0.5, abs=0.01)
    assert probs.argmax() == z.argmax()


def test_segments_mend_a_bend_and_shrug_off_a_wild_logit():
    z, y = rare_event(20_000, 1000)
    ideal = F.binary_cross_entropy_with_logits(z - torch.tensor(20.0).log(), y.float())
    warped = z.where(z < 1, 1 + 8 * (z - 1))
    wild = warped.index_fill(0, torch.tensor(0), 1e5)

    def loss(segments, fitted):
        calibrator = it.Calibrator(2, segments=segments).fit(fitted, y)
        return F.nll_loss(calibrator(warped).log(), y)

    assert loss(8, warped) < 1.01 * ideal
    assert loss(8, wild) < 1.2 * ideal
    assert loss(1, warped) > 1.05 * ideal


@both_forms
def test_multilabel_works_label_by_label(segments):
    y = torch.rand(2000, 3) < torch.tensor([0.5, 0.1, 0.02])
    z, prior = torch.randn(2000, 3) + 2 * y, [0.3, 0.01, 0.02]
    together = it.Calibrator(3, segments=segments, multilabel=True).fit(z, y, prior=prior)
    for i in range(3):
        alone = it.Calibrator(2, segments=segments).fit(z[:, i], y[:, i], prior=prior[i])
        assert_close(together(z)[:, i], alone(z[:, i])[:, 1])
    moved = it.Calibrator.from_priors([0.5] * 3, prior, multilabel=True)
    assert_close(moved(torch.zeros(1, 3))[0], torch.tensor(prior))


@both_forms
def test_a_fit_under_inference_mode_is_ordinary_state(segments, device):
    z, y = (part.to(device) for part in rare_event(500, 20))
    fitted, loaded = (it.Calibrator(2, segments=segments) for _ in range(2))
    with torch.inference_mode():
        fitted.fit(z.half(), y)
    loaded.load_state_dict(fitted.state_dict())
    fitted.load_state_dict(loaded.state_dict())
    assert_close(loaded(z), fitted(z))
    assert fitted(z.half()).dtype == torch.float32
    assert torch.autograd.grad(fitted(z.requires_grad_())[:, 1].sum(), z)[0].min() > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.fit([0.0, torch.nan], [0, 1]), "row 1"),
        (lambda c: c.fit([0.0, 1], [0, 2]), "outside 0 to 1"),
        (lambda c: c.fit([], []), "no rows"),
        (lambda c: c.fit([0.0, 1], [0, 1], weights=[1, -1]), r"weights\[1\]"),
        (lambda c: c.fit([0.0, 1], [0, 1], prior=[1, 2, 3]), "prior="),
        (lambda c: c(torch.zeros(2, 3)), "num_classes=2"),
        (lambda c: c.set_prior(0.1), "Call fit"),
        (lambda c: it.Calibrator(3, segments=4), "two classes"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(it.Calibrator(2))


@pytest.fixture(scope="module")
def forest_scores():
    """A forest's probabilities after undersampling, with exact 0s and 1s, and the true ones."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60_000, 3))
    truth = 1 / (1 + np.exp(5 - 2.5 * x[:, 0]))
    y = (rng.random(len(x)) < truth).astype(int)
    kept = np.flatnonzero((y == 1) | (rng.random(len(x)) < 0.1))[:3000]
    forest = RandomForestClassifier(50, min_samples_leaf=3, random_state=0).fit(x[kept], y[kept])
    return forest.predict_proba(x[30_000:]), y[30_000:], truth[30_000:]


@pytest.mark.parametrize("column", [slice(None), 1, slice(1, None)])
def test_probabilities_are_refused_unless_declared(forest_scores, column):
    probs, y, truth = forest_scores
    strayed = probs[:, column].copy()
    strayed[::300] = 1.5
    for given in (probs[:, column], strayed):
        with pytest.raises(ValueError, match='inputs="probabilities"'):
            it.Calibrator(2).fit(given, y)
    it.Calibrator(2, inputs="logits").fit(probs[:, column], y)

    assert {0, 1} <= set(probs[:, 1])
    calibrator = it.Calibrator(2, inputs="probabilities").fit(probs[:, column], y)
    calibrated = calibrator(probs[:, column])[:, 1].numpy()
    for low, high in [(0, 0.02), (0.02, 0.2), (0.2, 0.5), (0.5, 1)]:
        band = (calibrated > low) & (calibrated <= high)
        assert calibrated[band].mean() == pytest.approx(truth[band].mean(), rel=0.2, abs=0.002)


def test_probabilities_move_to_another_prior_with_no_fit():
    probs = torch.tensor([[0.99, 0.01], [0.5, 0.5], [0, 1]])
    with pytest.raises(ValueError, match='inputs="probabilities"'):
        it.Calibrator.from_priors(0.5, 0.1)(probs)
    moved = it.Calibrator.from_priors(0.5, 0.1, inputs="probabilities")(probs)
    assert moved[:, 1].tolist() == pytest.approx([0.001 / 0.892, 0.1, 1], rel=1e-3)


def test_a_calibrator_of_probabilities_is_saved_exported_and_refuses_logits():
    torch.manual_seed(0)
    truth = torch.rand(5000, 3) ** 4
    tags, given = truth.bernoulli(), truth.sqrt().round(decimals=2)
    build = partial(it.Calibrator, 3, multilabel=True, inputs="probabilities")
    restored = build()
    restored.load_state_dict(build().fit(given, tags).state_dict())
    assert (restored(given) - truth).abs().mean() < 0.02
    assert_close(torch.export.export(restored, (given,)).module()(given), restored(given))
    with pytest.raises(ValueError, match="not probabilities"):
        restored(given.logit())
    with pytest.raises(ValueError, match="between 0 and 1"):
        it.Calibrator(3, multilabel=True).fit(given, tags)
