"""The bank and the synthetic batch, against brute force."""

import pytest
import torch
from torch.nn import functional as F

from imbtrain.callbacks.embedding import (
    EmbeddingADASYN,
    EmbeddingBorderlineSMOTE,
    EmbeddingMixup,
    EmbeddingSMOTE,
    EmbeddingSpread,
)
from imbtrain.embedding.bank import Bank
from tests.support import blobs


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def banked(x, y, size=32):
    bank = Bank(int(y.max()) + 1, size, x.shape[1]).to(x.device)
    bank.add(x, y, torch.ones_like(x[:, 0]), step=0)
    return bank


def draw(callback, bank, live, labels, target=None):
    target = torch.ones(bank.classes, device=live.device) if target is None else target
    planner = callback.settings.planner(callback.settings.synthetic_rows)
    return planner.plan(bank, target, 4, seeded()).draw(2, live, labels)


def on_segments(rows, start, ends):
    """Whether each row lies between ``start`` and each of ``ends``."""
    detour = (rows - start).norm(dim=1)[:, None] + (rows[:, None] - ends).norm(dim=2)
    return detour - (ends - start).norm(dim=1) < 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_bank_keeps_the_last_finite_rows_of_each_class(seed, device):
    generator, bank, expected = seeded(seed), Bank(3, 5, 1).to(device), [[], [], []]
    for step, count in enumerate([2, 30, 1, 7]):
        rows = torch.randn(count, 1, generator=generator)
        rows[rows > 1] = torch.nan if step % 2 else torch.inf
        labels = torch.randint(4, (count,), generator=generator)
        bank.add(rows.to(device), labels.to(device), torch.ones(count, device=device), step=step)
        for row, label in zip(rows, labels, strict=True):
            if label < 3 and row.isfinite():
                expected[label].append(row.item())
        for label in range(3):
            held = bank.rings[label][bank.occupied[label]].flatten().tolist()
            assert sorted(held) == sorted(expected[label][-5:])
        assert bank.rows.isfinite().all()


def test_a_bank_too_large_is_refused():
    with pytest.raises(ValueError, match="bank_size=32 would keep"):
        Bank(50_000, 32, 768)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_partners_are_the_k_nearest_of_the_anchors_class(metric, device):
    x, y = (part.to(device) for part in blobs([30, 20, 10]))
    live, labels = 2 * blobs([3], seed=3)[0].to(device), torch.arange(3, device=device)
    batch = draw(EmbeddingSMOTE(k=3, metric=metric, rows=90), banked(x, y), live, labels)
    for label, anchor in enumerate(live):
        own = x[y == label]
        apart = (own - anchor).norm(dim=1)
        apart = apart if metric == "euclidean" else -F.cosine_similarity(own, anchor[None])
        rows = batch.rows[batch.labels[:, 0] == label]
        hits = on_segments(rows, anchor, own[apart.argsort()[:3]])
        assert len(rows) == 30
        assert hits.any(1).all()
        assert hits.any(0).all()


def test_a_rows_own_copy_is_not_its_partner():
    x, y = blobs([4, 4])
    batch = draw(EmbeddingSMOTE(k=1), banked(x, y), x, y)
    assert (batch.rows[:, None] - x).norm(dim=2).min() > 0


def test_only_classes_in_both_the_batch_and_the_bank_are_made():
    x, y = blobs([10, 10, 10])
    bank = Bank(3, 32, 6)
    bank.add(x[y != 1], y[y != 1], torch.ones(20), step=0)
    batch = draw(EmbeddingSMOTE(), bank, x[y != 0], y[y != 0])
    assert batch.labels.eq(2).all()
    assert batch.weights.eq(1).all()
    assert draw(EmbeddingSMOTE(), bank, x[y == 1], y[y == 1]).weights.eq(0).all()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_tiny_class_uses_the_neighbours_that_it_has(size):
    x, y = blobs([10, size])
    live = blobs([1], seed=5)[0]
    batch = draw(EmbeddingSMOTE(), banked(x, y), live, torch.ones(1).long())
    assert on_segments(batch.rows, live[0], x[y == 1]).any(1).all()


def test_the_batch_has_the_target_mix():
    x, y = blobs([30, 5])
    batch = draw(EmbeddingSMOTE(rows=100), banked(x, y), x, y, target=torch.tensor([0.8, 0.2]))
    assert batch.labels.flatten().bincount().tolist() == pytest.approx([80, 20], abs=4)


@pytest.mark.parametrize("method", [EmbeddingSMOTE, EmbeddingADASYN, EmbeddingMixup])
def test_gradients_reach_live_rows_but_not_ignored_ones(method):
    x, y = blobs([10, 5, 5])
    live = x.clone().requires_grad_()
    draw(method(rows=512), banked(x[y < 2], y[y < 2]), live, y).rows.square().sum().backward()
    assert torch.equal(live.grad.any(1), y < 2)


def line():
    """Class 0 at -1 to -20 and class 1 at 1 to 20, on a line."""
    x = torch.cat([-torch.arange(1.0, 21), torch.arange(1.0, 21)])[:, None]
    return x, (x[:, 0] > 0).long()


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (EmbeddingSMOTE, [1, 1, 1]),
        (EmbeddingADASYN, [10, 6, 0]),
        (EmbeddingBorderlineSMOTE, [0, 1, 0]),
    ],
)
def test_anchors_count_by_their_papers_rule(method, expected):
    # The three anchors have 10, 6 and 0 rows of class 0 among their ten nearest.
    live = torch.tensor([[-15.2], [-1.2], [15.2]], requires_grad=True)
    batch = draw(method(rows=300), banked(*line()), live, torch.ones(3).long())
    rare = batch.labels[:, 0] == 1
    each = []
    for row in batch.rows[rare]:
        each.append(torch.autograd.grad(row, live, retain_graph=True)[0].argmax())
    found = torch.stack([batch.weights[rare][torch.stack(each) == i].mean() for i in range(3)])
    expected = torch.tensor(expected)
    torch.testing.assert_close(found / found.max(), expected / expected.max())
    assert batch.weights[rare].sum() == pytest.approx(300, rel=1e-4)


@pytest.mark.parametrize("method", [EmbeddingADASYN, EmbeddingBorderlineSMOTE])
def test_separated_classes_fall_back_to_even_weights(method):
    x, y = blobs([30, 30], spread=100)
    assert draw(method(), banked(x, y), x, y).weights.eq(1).all()


def test_the_guard_removes_rows_of_a_stray_anchor():
    live = torch.tensor([[-15.2], [15.2]])
    batch = draw(EmbeddingSMOTE(guard=True), banked(*line()), live, torch.ones(2).long())
    rare = batch.labels[:, 0] == 1
    assert torch.equal(batch.cleaned[rare], batch.rows[rare, 0] < 10)
    assert torch.equal(batch.weights[:, 0] == 0, batch.cleaned)
    assert 0 < batch.cleaned.sum() < rare.sum()


def test_enn_removes_what_scikit_learn_would_misclassify():
    from sklearn.neighbors import KNeighborsClassifier

    x, y = blobs([30, 20, 20], spread=0.3)
    batch = draw(EmbeddingSMOTE(clean="enn"), banked(x, y), *blobs([9, 9, 9], spread=0.3, seed=1))
    voted = KNeighborsClassifier(3).fit(x, y).predict(batch.rows)
    assert batch.cleaned.tolist() == (torch.tensor(voted) != batch.labels[:, 0]).tolist()
    assert batch.cleaned.any()


def test_tomek_removes_what_imbalanced_learn_would():
    from imblearn.under_sampling import TomekLinks

    x, y = blobs([30, 30], features=2, spread=0.1)
    live = blobs([50, 50], features=2, spread=0.1, seed=1)
    batch = draw(EmbeddingSMOTE(clean="tomek"), banked(x, y), *live)
    links = TomekLinks(sampling_strategy="all")
    links.fit_resample(
        torch.cat([batch.rows, x]).numpy(), torch.cat([batch.labels[:, 0], y]).numpy()
    )
    assert batch.cleaned.tolist() == [row not in links.sample_indices_ for row in range(64)]
    assert batch.cleaned.any()


def test_mixup_blends_labels_as_it_blends_rows(device):
    y = torch.tensor([0] * 64 + [1] * 4 + [2], device=device)
    live = F.one_hot(y).float()
    batch = draw(EmbeddingMixup(rows=2000), banked(live, y), live, y)
    soft = torch.zeros_like(batch.rows).scatter_add(1, batch.labels, batch.weights)
    torch.testing.assert_close(batch.rows, soft)
    anchors, partners = (labels.bincount().cpu() / 2000 for labels in batch.labels.T)
    assert anchors.tolist() == pytest.approx([8 / 11, 2 / 11, 1 / 11], abs=0.03)
    assert partners.tolist() == pytest.approx([64 / 69, 4 / 69, 1 / 69], abs=0.03)


def test_mixup_adds_the_variance_within_classes():
    x, y = blobs([500, 20], spread=10)
    plain, spread = (
        draw(EmbeddingMixup(rows=2000, spread=factor), banked(x, y), x, y).rows for factor in (0, 2)
    )
    assert (spread - plain).std() == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("spread", [1, 2])
def test_a_lone_row_borrows_the_spread_of_the_other_classes(spread):
    x, y = blobs([32, 1])
    batch = draw(EmbeddingSpread(rows=20_000, spread=spread), banked(x, y), x, y)
    rare, deviations = batch.rows[batch.labels[:, 0] == 1], x[y == 0] - x[y == 0].mean(0)
    assert len(rare) == pytest.approx(10_000, abs=100)
    torch.testing.assert_close(rare.mean(0), x[y == 1][0], atol=0.1, rtol=0)
    torch.testing.assert_close(rare.std(0), spread * deviations.std(0), atol=0, rtol=0.1)
