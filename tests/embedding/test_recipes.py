"""Under the usual recipes, the head scores for the target mix and the bank holds pure rows."""

import pytest
import torch
from torch.distributions import Beta
from torch.nn import functional as F
from torch.utils.data import default_collate

import imbtrain as it
from tests.embedding.support import fit, loader, recalls, stepping
from tests.support import PlainModule, blobs

SIZES = (1800, 180, 60)
LOG_PRIOR = torch.tensor(SIZES).log().log_softmax(0)


def mixup(x):
    share, partners = Beta(0.8, 0.8).sample(), torch.randperm(len(x))
    return share * x + (1 - share) * x[partners], share, partners


def cutmix(x):
    cut, partners = int(torch.randint(x.shape[1] + 1, ())), torch.randperm(len(x))
    return torch.cat([x[:, :cut], x[partners, cut:]], 1), cut / x.shape[1], partners


def with_two_losses(mix):
    def step(module, x, y):
        x, share, partners = mix(x)
        logits = module(x)
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(
            logits, y[partners]
        )

    return step


def softened(mix, x, y):
    x, share, partners = mix(x)
    targets = F.one_hot(y, 3).float()
    return x, share * targets + (1 - share) * targets[partners]


def soft_loss(module, x, targets):
    return torch.sum(-targets * F.log_softmax(module(x), -1), -1).mean()


def weighted_by_hand(module, x, y):
    losses = -(module(x) + LOG_PRIOR / 2).log_softmax(1)[range(len(y)), y]
    return (losses * (0.5 + torch.rand(len(y))) * (1 + y)).mean()


# The step, and what the collate function does to a batch.
RECIPES = {
    "mixup": (with_two_losses(mixup), None),
    "cutmix": (with_two_losses(cutmix), None),
    "mixup to soft targets": (lambda m, x, y: soft_loss(m, *softened(mixup, x, y)), None),
    "mixup in collate": (soft_loss, lambda x, y: softened(mixup, x, y)),
    "cutmix in collate": (soft_loss, lambda x, y: softened(cutmix, x, y)),
    "soft targets": (soft_loss, lambda x, y: (x, 0.9 * F.one_hot(y, 3) + 0.1 / 3)),
    "smoothing": (lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.1), None),
    "one-hot BCE": (
        lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), F.one_hot(y, 3).float()),
        None,
    ),
    "offset and row weights": (weighted_by_hand, None),
}


def trained(step, change=None, **options):
    def collate(rows):
        return (change or (lambda *batch: batch))(*default_collate(rows))

    module, callback = stepping(step, outputs=3, lr=2e-3), it.EmbeddingSMOTE(**options)
    fit(callback, module, loader(SIZES, shuffle=True, collate_fn=collate), steps=200)
    return recalls(module, 3), callback


@pytest.fixture(scope="module")
def plain():
    return trained(lambda m, x, y: F.cross_entropy(m(x), y))[0]


@pytest.mark.parametrize("name", RECIPES)
def test_each_class_is_recalled_as_under_plain_cross_entropy(name, plain):
    found, _ = trained(*RECIPES[name])
    torch.testing.assert_close(found, plain, atol=0.15, rtol=0)
    assert found.mean() > plain.mean() - 0.03


@pytest.mark.parametrize("finishes", [False, True])
def test_mixup_does_not_move_the_boundary_towards_the_common_class(finishes):
    def specificity(**options):
        torch.manual_seed(0)
        (x, y), module = blobs((6000, 120), spread=1.2), PlainModule(lr=3e-3)
        criterion, optimizer = (
            it.EmbeddingLoss(module.head, **options),
            module.configure_optimizers(),
        )
        for rows in torch.randint(len(y), (400, 128)):
            mixed, targets = softened(mixup, x[rows], y[rows])
            optimizer.zero_grad()
            criterion(module.encoder(mixed).relu(), targets[:, :2]).backward()
            optimizer.step()
        if finishes:
            criterion.finish()
        return (module(blobs([4000], spread=1.2, seed=1)[0]).argmax(1) == 0).float().mean()

    assert specificity() > specificity(weight=0) + 0.02


def test_blends_stay_out_of_the_bank():
    def step(module, x, y):
        x, targets = softened(mixup, F.one_hot(y, 16).float(), y)
        return F.cross_entropy(module.head(x), targets)

    bank = trained(step)[1]._criterion.oversampler.bank
    rows, labels, _ = bank.contents()
    assert labels.bincount().min() > 50
    assert rows.gather(1, labels[:, None]).quantile(0.02) > 0.8


def test_rows_of_no_weight_teach_nothing():
    def step(module, x, y, junk):
        is_real = torch.arange(len(y)) % 4 > 0
        losses = F.cross_entropy(module(x), y.where(is_real, junk), reduction="none")
        return (losses * is_real).mean()

    first, second = (trained(lambda *args, junk=junk: step(*args, junk))[0] for junk in (0, 2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("teachers_prior", [0, LOG_PRIOR], ids=["balanced", "natural"])
def test_distillation_ends_balanced_whatever_the_teachers_mix(teachers_prior, plain):
    x, y = blobs([3000] * 3, spread=0.6)
    centres = torch.stack([x[y == label].mean(0) for label in range(3)])

    def step(module, x, y):
        teacher, logits = teachers_prior - torch.cdist(x, centres).square() / 2, module(x)
        gap = F.kl_div((logits / 4).log_softmax(1), (teacher / 4).softmax(1), reduction="batchmean")
        return 0.1 * F.cross_entropy(logits, y) + 0.9 * 16 * gap

    torch.testing.assert_close(trained(step)[0], plain, atol=0.1, rtol=0)
