"""Tiny encoders with random weights, and texts and pictures that they can tell apart."""

import shlex

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from PIL import Image

from imbtrain import cli

TOPICS = {
    "billing": ["invoice", "charged", "refund", "card"],
    "login": ["password", "locked", "account", "code"],
    "outage": ["down", "error", "slow", "crash"],
}
FILLERS = ["the", "my", "is", "was", "please", "help", "today", "again", "and", "it", "not", "a"]
COLOURS = {"sound": (40, 160, 40), "rust": (200, 90, 20), "crack": (30, 30, 150)}
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS]
    words += [word for own in TOPICS.values() for word in own]
    (folder / "vocab.txt").write_text("\n".join(words))
    torch.manual_seed(0)
    hf.BertModel(hf.BertConfig(vocab_size=len(words), **SMALL)).save_pretrained(folder)
    hf.BertTokenizerFast.from_pretrained(folder, model_max_length=32).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def image_encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=8, **SMALL)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    return str(folder)


@pytest.fixture
def tickets():
    def make(rows, seed=0):
        rng = np.random.default_rng(seed)
        teams = rng.choice(list(TOPICS), rows, p=[0.75, 0.18, 0.07])
        words = (
            [*rng.choice(FILLERS, rng.integers(4, 9)), *rng.choice(TOPICS[t], 3)] for t in teams
        )
        return pd.DataFrame({"body": [" ".join(rng.permutation(w)) for w in words], "team": teams})

    return make


@pytest.fixture
def photos():
    def make(folder, sizes=(40, 12, 8), seed=0):
        rng, rows = np.random.default_rng(seed), []
        for (name, colour), size in zip(COLOURS.items(), sizes, strict=True):
            (folder / name).mkdir(parents=True)
            for index in range(size):
                pixels = rng.normal(colour, 25, (*rng.integers(10, 40, 2), 3)).clip(0, 255)
                file = f"{name}/{index:03}.{['png', 'JPG'][index % 2]}"
                Image.fromarray(pixels.astype(np.uint8)).save(folder / file)
                rows.append((f"{folder.name}/{file}", name))
        return pd.DataFrame(rows, columns=["scan", "finding"])

    return make


@pytest.fixture
def imbtrain(tmp_path, monkeypatch):
    monkeypatch.setattr("imbtrain.cli.report._charts", lambda outcome: {})
    monkeypatch.chdir(tmp_path)
    return lambda command: cli.run(shlex.split(command))
