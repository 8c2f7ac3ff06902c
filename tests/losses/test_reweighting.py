import lightning as L
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import imbtrain as it
from imbtrain.callbacks.reweighting import DeferredReweighting
from tests.support import PlainModule, blobs, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")

COUNTS = [72, 8]


class Module(PlainModule):
    def __init__(self, criterion):
        torch.manual_seed(0)
        super().__init__()
        self.criterion, self.weighted = criterion, []

    def loss(self, logits, y):
        self.weighted.append(self.criterion.log_shift is not None)
        return self.criterion(logits, y)


def fit(module, *callbacks, start=0.5, checkpoint=None, **options):
    trainer = quiet_trainer(callbacks=[DeferredReweighting(start), *callbacks], **options)
    loader = DataLoader(TensorDataset(*blobs(COUNTS)), batch_size=20)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return module


@pytest.mark.parametrize(
    "limits", [{"max_epochs": 3}, {"max_steps": 12}, {"max_epochs": 50, "max_steps": 12}]
)
def test_weights_start_at_the_asked_share(limits):
    assert fit(Module(it.LDAMLoss(COUNTS)), **limits).weighted == [False] * 6 + [True] * 6


def test_until_then_training_is_plain():
    costs = it.CostMatrix.binary(fp=1, fn=9)
    plain = Module(it.FocalLoss(0))
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(plain, DataLoader(TensorDataset(*blobs(COUNTS)), 20))
    for loss in (it.ClassBalancedLoss(COUNTS), it.CostWeightedCrossEntropy(costs)):
        assert_close(fit(Module(loss), start=1, max_epochs=1).state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("epoch", [0, 2])
def test_a_resumed_run_equals_an_unbroken_one(epoch, tmp_path):
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = fit(Module(it.LDAMLoss(COUNTS)), saver, max_epochs=4, enable_checkpointing=True)
    path = tmp_path / f"epoch={epoch}.ckpt"
    resumed = fit(Module(it.LDAMLoss(COUNTS)), checkpoint=path, max_epochs=4)
    assert resumed.weighted == unbroken.weighted[4 * (epoch + 1) :]
    assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_refuses_what_it_cannot_schedule():
    with pytest.raises(ValueError, match="no imbtrain loss with class weights"):
        fit(Module(it.FocalLoss()), max_epochs=1)
    with pytest.raises(ValueError, match="max_epochs or max_steps"):
        fit(Module(it.LDAMLoss(COUNTS)), max_epochs=-1)


def test_a_stream_must_reach_the_start():
    def weighted(**limits):
        module = Module(it.LDAMLoss(COUNTS))
        stream = iter([blobs(COUNTS)] * 4)
        quiet_trainer(callbacks=[DeferredReweighting(0.5)], **limits).fit(module, stream)
        return module.weighted

    with pytest.raises(ValueError, match="never start"):
        weighted(max_epochs=1)
    assert weighted(max_steps=4) == [False, False, True, True]
