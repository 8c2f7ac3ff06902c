"""Fine-tune a Hugging Face model on a CSV file with the columns text and label (0 or 1)."""

import argparse

import lightning as L
import pandas as pd
import torch
from sklearn.model_selection import train_test_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import imbtrain as it
from imbtrain.functional.metrics import average_precision

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="name or folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--lr", type=float, default=3e-5)
args = parser.parse_args()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = AutoModelForSequenceClassification.from_pretrained(args.model).train()

    def training_step(self, batch, batch_idx):
        return self.network(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.network(**batch)

    def predict_step(self, batch, batch_idx):
        return self.network(**batch).logits

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), args.lr)


def collate(rows):
    texts, labels = zip(*rows, strict=True)
    batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor(labels)}


def loader(part, sampler=None):
    rows = list(zip(part.text, part.label, strict=True))
    return it.DataLoader(rows, batch_size=16, sampler=sampler, collate_fn=collate)


L.seed_everything(0)
table = pd.read_csv(args.csv, keep_default_na=False)
train, rest = train_test_split(table, test_size=0.4, stratify=table.label)
val, test = train_test_split(rest, test_size=0.5, stratify=rest.label)
tokenizer, model = AutoTokenizer.from_pretrained(args.model), Model()

# Token ids cannot be blended, but the embeddings that enter the classifier can.
calibrate = it.Calibrate()
trainer = L.Trainer(
    callbacks=[it.EmbeddingSMOTE(), calibrate],
    devices=1,
    max_steps=args.steps,
    val_check_interval=args.steps,
    check_val_every_n_epoch=None,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(model, loader(train, it.UnderSampler(train.label, ratio=0.25)), loader(val))

probs = calibrate.probabilities(torch.cat(trainer.predict(model, loader(test))))
print(f"Average precision: {average_precision(probs, test.label):.3f}")
print(f"Rate of class 1: {test.label.mean():.3f}")
print(f"Mean probability: {probs[:, 1].mean():.3f}")
