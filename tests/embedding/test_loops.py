"""EmbeddingLoss in a loop of one's own."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import imbtrain as it
from tests.embedding.support import METHODS, Module, fit, loader, recalls, weights


def train(module, criterion, batches, optimizer=None):
    optimizer = optimizer or module.configure_optimizers()
    for x, *rest in batches:
        optimizer.zero_grad()
        criterion(module.encoder(x).relu(), *rest).backward()
        optimizer.step()
    return module


def finished(batches, outputs=2, **options):
    module = Module(outputs)
    criterion = it.EmbeddingLoss(module.head, seed=0, **options)
    train(module, criterion, batches)
    criterion.finish()
    return module, criterion


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("callback", METHODS)
def test_it_trains_as_the_callback_does(callback, refit):
    module, _ = finished(loader(), method=callback._method, refit=refit)
    expected = fit(callback("head", seed=0, refit=refit))
    torch.testing.assert_close(weights(module), weights(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize("outputs", [1, 2])
def test_probabilities_that_are_0_or_1_train_as_class_indices(outputs):
    soft = [(x, F.one_hot(y, 2).float() if outputs == 2 else y.float()) for x, y in loader()]
    first, second = (recalls(finished(data, outputs)[0]) for data in (loader(), soft))
    torch.testing.assert_close(first, second, atol=0.03, rtol=0)


def test_row_weights_count_towards_the_mix():
    _, criterion = finished([(x, y, 1 + 3 * y) for x, y in loader()] * 3)
    assert criterion.stats()["offset"].diff().exp().item() == pytest.approx(4 / 19, rel=0.1)


@pytest.mark.parametrize("stop", [3, 16, 27])
def test_its_state_resumes_exactly(stop):
    batches, module, file = list(loader()) * 2, Module(), io.BytesIO()
    criterion, optimizer = it.EmbeddingLoss(module.head, seed=0), module.configure_optimizers()
    train(module, criterion, batches[:stop], optimizer)
    torch.save(criterion.state_dict(), file)
    resumed = it.EmbeddingLoss(module.head)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(module, resumed, batches[stop:], optimizer)
    resumed.finish()
    assert torch.equal(weights(module), weights(finished(batches)[0]))


def test_as_a_submodule_it_adds_no_parameters_and_is_saved_with_the_model():
    module, criterion = finished(loader())
    count, module.criterion = len(weights(module)), criterion
    twin = Module()
    twin.criterion = it.EmbeddingLoss(twin.head)
    twin.load_state_dict(module.state_dict())
    assert len(weights(module)) == count
    torch.testing.assert_close(twin.criterion.stats(), criterion.stats())


def test_validation_leaves_the_state_alone():
    module, criterion = finished(loader())
    before, (x, y) = criterion.state_dict(), loader().dataset.tensors
    rows = module.encoder(x).relu()
    with torch.no_grad():
        loss = criterion(rows, y)
    assert loss == criterion.eval()(rows, y)
    torch.testing.assert_close(
        loss, F.cross_entropy(module.head(rows) + criterion.stats()["offset"], y)
    )
    torch.testing.assert_close(criterion.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_on_a_device(device, dtype):
    module = Module().to(device)
    criterion, optimizer = it.EmbeddingLoss(module.head), module.configure_optimizers()
    for x, y in loader():
        with torch.autocast(device.type, dtype):
            loss = criterion(module.encoder(x.to(device)).relu(), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    criterion.finish()
    assert recalls(module.cpu()).min() > 0.6


def test_a_batch_of_nan_leaves_a_usable_head():
    head, (x, y) = nn.Linear(6, 2), loader().dataset.tensors
    criterion = it.EmbeddingLoss(head)
    for step in range(20):
        criterion(x * torch.nan if step % 3 == 0 else x, y)
    criterion.finish()
    assert criterion.stats()["refits"] > 0
    assert (head(x).argmax(1) == y)[y == 1].float().mean() > 0.6


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (torch.tensor([0, 1, 3, 1]), "outside"),
        (torch.tensor([0, 1]), "labels have shape"),
        (torch.ones(4, 3), "one class a row"),
    ],
)
def test_bad_targets_are_refused(target, reason):
    with pytest.raises(ValueError, match=reason):
        it.EmbeddingLoss(nn.Linear(5, 3))(torch.randn(4, 5), target)


def test_a_reloaded_loss_validates_alike_and_one_that_never_trained_says_so():
    (module, criterion), (x, y) = finished(loader()), loader().dataset.tensors
    rows, twin = module.encoder(x), it.EmbeddingLoss(module.head).eval()
    twin(rows, y)
    with pytest.raises(ValueError, match="only in training mode"):
        twin.finish()
    twin.load_state_dict(criterion.state_dict())
    assert twin(rows, y) == criterion.eval()(rows, y)
