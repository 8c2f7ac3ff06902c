"""Hugging Face's Trainer, on tiny models."""

import pytest
import torch
import transformers as hf
from sklearn.metrics import average_precision_score
from torch.nn import functional as F

import imbtrain as it
from imbtrain.integrations.huggingface import Trainer
from tests.embedding.support import weights
from tests.integrations.support import (
    MODELS,
    arguments,
    balanced_accuracy,
    bert,
    inputs_of,
    texts,
)

TRAIN, VALIDATION = texts(), texts((270, 27, 10), seed=1)
LABELS = TRAIN.datasets["labels"]


def trainer_of(folder, model=None, options=None, **more):
    data = {"train_dataset": TRAIN, "eval_dataset": VALIDATION}
    return Trainer(model or bert(), arguments(folder, **options or {}), **data | more)


def trained(*args, resume=None, **kwargs):
    trainer = trainer_of(*args, **kwargs)
    trainer.train(resume)
    return trainer


def logits_of(model, rows=VALIDATION):
    return model.eval()(**inputs_of(rows)).logits.detach()


def test_with_none_of_its_arguments_it_trains_as_the_original(tmp_path):
    original = hf.Trainer(bert(), arguments(tmp_path), train_dataset=TRAIN)
    original.train()
    assert torch.equal(weights(trained(tmp_path).model), weights(original.model))


@pytest.mark.parametrize("name", MODELS)
def test_oversampling_finds_the_head_and_lifts_the_rare_classes(name, tmp_path):
    smote = it.EmbeddingSMOTE()
    model = trained(tmp_path, MODELS[name](), oversampling=smote).model
    assert balanced_accuracy(model) > 0.75
    assert balanced_accuracy(trained(tmp_path, MODELS[name]()).model) < 0.55
    expected = (LABELS.bincount() / 450).log()
    torch.testing.assert_close(smote.stats()["offset"], expected, atol=0.25, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing_factor": 0.1},
        {"gradient_accumulation_steps": 2, "max_steps": 20},
        {"bf16": True},
    ],
    ids=str,
)
def test_oversampling_under_the_trainers_options(options, tmp_path):
    model = trained(tmp_path, options=options, oversampling=it.EmbeddingSMOTE()).model
    assert balanced_accuracy(model) > 0.75


def test_a_sampler_and_a_loss_are_not_corrected_twice(tmp_path):
    smote, sampler = it.EmbeddingSMOTE(), it.BalancedSampler(LABELS, power=0.5, seed=0)
    loss = it.LogitAdjustedLoss(LABELS.bincount().sqrt())
    trained(tmp_path, sampler=sampler, compute_loss_func=loss, oversampling=smote)
    assert smote.stats()["offset"].abs().max() < 0.25


@pytest.mark.parametrize("batches", [1, 4])
def test_a_loss_gives_the_gradient_of_the_whole_step(batches, tmp_path):
    def still():
        model = bert()
        for layer in model.modules():
            layer.p = layer.dropout_prob = 0.0
        return model

    options = {"optim": "sgd", "max_steps": 1, "learning_rate": 1.0, "max_grad_norm": 0}
    options |= {
        "gradient_accumulation_steps": batches,
        "per_device_train_batch_size": 512 // batches,
    }
    trainer = hf.Trainer(
        still(),
        arguments(tmp_path, **options),
        train_dataset=TRAIN,
        compute_loss_func=it.FocalLoss(),
    )
    trainer.train()
    model = still()
    losses = F.cross_entropy(model(**inputs_of(TRAIN)).logits, LABELS, reduction="none")
    ((1 - (-losses).exp()) ** 2 * losses).mean().backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    torch.testing.assert_close(weights(trainer.model), weights(model), atol=1e-4, rtol=0)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def run(resume):
        sampler, smote = it.UnderSampler(LABELS, 0.1, seed=int(bool(resume))), it.EmbeddingSMOTE()
        options = {"save_strategy": "steps", "save_steps": 19, "max_steps": 36}
        more = {"sampler": sampler, "oversampling": smote, "calibrate": it.Calibrate()}
        return weights(trained(tmp_path, options=options, resume=resume, **more).model)

    assert torch.equal(run(None), run(str(tmp_path / "checkpoint-19")))


@pytest.mark.parametrize("name", ["bert", "gpt2 with LoRA"])
def test_calibration_belongs_to_the_best_weights_and_never_sees_a_test_set(name, tmp_path):
    calibrate = it.Calibrate(costs=it.CostMatrix.balanced([0.8, 0.1, 0.1]))
    options = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 10,
        "save_steps": 10,
    }
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "log_loss"}
    options |= {"greater_is_better": True}  # so that the best is an early one
    trainer = trained(
        tmp_path, MODELS[name](), options, oversampling=it.EmbeddingSMOTE(), calibrate=calibrate
    )
    trainer.evaluate(texts([20] * 3))
    trainer.predict(texts([20] * 3))
    assert not trainer.state.best_model_checkpoint.endswith("-40")

    logits, labels = logits_of(trainer.model), VALIDATION.datasets["labels"]
    expected = it.Calibrator(3).fit(logits, labels)(logits)
    trainer.save_model(tmp_path / "final")
    folders = tmp_path / "final", trainer.state.best_model_checkpoint
    for fitted in (
        calibrate,
        *(it.Calibrate.from_checkpoint(f"{f}/calibrate.ckpt") for f in folders),
    ):
        torch.testing.assert_close(fitted.probabilities(logits), expected, atol=1e-4, rtol=0)
        assert fitted.costs == calibrate.costs
    by_class = average_precision_score(F.one_hot(labels), expected, average=None)
    assert trainer.evaluate()["eval_ap"] == pytest.approx(by_class.mean(), abs=1e-3)


def test_tokens_are_oversampled_and_calibrated(tmp_path):
    def tagged(rows):
        ids = rows.datasets["input_ids"]
        tags = ((ids == 4).long() + 2 * (ids == 7)).where(ids > 0, -100)
        return torch.utils.data.StackDataset(**inputs_of(rows), labels=tags)

    calibrate, data = (
        it.Calibrate(),
        {"train_dataset": tagged(TRAIN), "eval_dataset": tagged(VALIDATION)},
    )
    model, more = bert(hf.BertForTokenClassification), {"compute_loss_func": it.FocalLoss()}
    trained(
        tmp_path,
        model,
        oversampling=it.EmbeddingSMOTE(),
        calibrate=calibrate,
        **data | more,
    )
    assert len(calibrate.held_out.labels) == VALIDATION.datasets["attention_mask"].sum()
    assert calibrate.figures()["ap"] > 0.55  # 0.45 with no oversampling


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"sampler": it.BalancedSampler(LABELS[:100])}, "100"),
        ({"oversampling": "smote"}, "Pass EmbeddingSMOTE"),
        ({"calibrate": True}, "Pass Calibrate"),
        ({"calibrate": it.Calibrate(), "eval_dataset": None}, "needs validation data"),
        ({"calibrate": it.Calibrate(weights="w")}, "drops other columns"),
        (
            {
                "calibrate": it.Calibrate(),
                "compute_loss_func": it.ExpectedCostLoss(it.CostMatrix.balanced([8, 1, 1])),
            },
            "apply them twice",
        ),
    ],
)
def test_what_cannot_work_is_refused(bad, reason, tmp_path):
    with pytest.raises((ValueError, TypeError), match=reason):
        trained(tmp_path, **bad)
