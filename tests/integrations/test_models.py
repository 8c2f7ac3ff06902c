"""Hugging Face's models under Lightning, and in a Decider."""

import lightning as L
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader, StackDataset

import imbtrain as it
from tests.integrations.support import MODELS, balanced_accuracy, inputs_of, texts
from tests.support import quiet_trainer


class FineTuned(L.LightningModule):
    def __init__(self, model, lr=1e-4):
        super().__init__()
        self.model, self.lr = model.train(), lr

    def training_step(self, batch):
        return self.model(**batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


@pytest.mark.parametrize("name", MODELS)
def test_the_callbacks_need_no_arguments_and_the_result_exports(name, tmp_path):
    model, calibrate, validation = MODELS[name](), it.Calibrate(), texts(seed=1)
    trainer = quiet_trainer(callbacks=[it.EmbeddingSMOTE(), calibrate], max_steps=40)
    trainer.fit(FineTuned(model), DataLoader(texts(), 32), DataLoader(validation, 256))
    assert balanced_accuracy(model) > 0.75

    decider = it.Decider(model, calibrate.calibrator, it.MinExpectedCost(calibrate.costs))
    shares = decider(**inputs_of(validation))["probabilities"].mean(0)
    torch.testing.assert_close(shares, torch.tensor([450, 45, 17]) / 512, atol=0.003, rtol=0)

    torch.export.save(
        decider.export(**{name: part[:, :1] for name, part in inputs_of(texts([1])).items()}),
        tmp_path / "decider.pt2",
    )
    program = torch.export.load(tmp_path / "decider.pt2").module()
    for rows in (texts([1], length=4), texts([5, 5, 5], length=23)):
        torch.testing.assert_close(program(**inputs_of(rows)), decider(**inputs_of(rows)))


def test_a_real_encoder_learns_a_class_from_three_texts():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("the Hugging Face Hub is out of reach")
    words = [
        "bread cheese soup rice pasta salad cake beans pizza curry",
        "violin piano drums flute guitar trumpet cello",
        "thunder snow fog hail rain drizzle",
    ]
    frames = ["I like {}", "More {} today", "What about the {}?", "No {} for me", "Such {}!"]
    seen, unseen = [], []
    for label, (names, used) in enumerate(zip(map(str.split, words), [5, 2, 1], strict=True)):
        seen += [(frame.format(word), label) for word in names[:-3] for frame in frames[:used]]
        unseen += [(frames[0].format(word), label) for word in names[-3:]]

    def encoded(rows):
        sentences, labels = zip(*rows, strict=True)
        return dict(
            tokenizer(list(sentences), padding=True, return_tensors="pt"),
            labels=torch.tensor(labels),
        )

    torch.manual_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
    model.bert.embeddings.requires_grad_(False)
    data = DataLoader(StackDataset(**encoded(seen)), 12, shuffle=True)
    quiet_trainer(callbacks=[it.EmbeddingSMOTE()], max_steps=24).fit(FineTuned(model, 5e-5), data)
    test = encoded(unseen)
    assert (model.eval()(**test).logits.argmax(1) == test["labels"]).sum() >= 8
