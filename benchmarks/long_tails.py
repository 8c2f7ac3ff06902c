"""Long-tailed text and image sets, and the pretrained encoders that are fine-tuned on them."""

import copy
import os
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from torch import nn

from benchmarks.datasets import DATA

IMAGES = Path(os.environ.get("IMBTRAIN_IMAGES", "data/images"))
TEXT_ENCODER, IMAGE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
TEXT_SETS, IMAGE_SETS = ["banking77", "goemotions", "ohsumed"], ["cifar100", "cifar10"]
TOKENS, PIXELS, TUNED_BLOCKS, WIDTH = 24, 112, 2, 384
# Training rows of the largest class and of the smallest.
TAILS = {"banking77": (150, 3), "cifar100": (150, 3), "cifar10": (1000, 10)}
SCORED_ROWS = 3000


@cache
def pretrained(name):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(name)


class TextEncoder(nn.Module):
    """A BERT with mean pooling. All but its word embeddings are trained."""

    def __init__(self, bert):
        super().__init__()
        self.bert = copy.deepcopy(bert).train()
        self.bert.pooler = None
        self.bert.embeddings.word_embeddings.requires_grad_(False)

    def forward(self, ids):
        mask = ids > 0
        states = self.bert(ids, mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class TextBlocks(nn.Module):
    """MiniLM's last blocks. The frozen ones before them run once, in :func:`frozen_tokens`."""

    def __init__(self):
        super().__init__()
        self.blocks = copy.deepcopy(pretrained(TEXT_ENCODER).encoder.layer[-TUNED_BLOCKS:]).train()

    def forward(self, states):
        mask, states = states.any(2), states.float()
        for block in self.blocks:
            states = block(states, mask[:, None, None])
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class ImageEncoder(nn.Module):
    """DINOv2's last blocks. The frozen ones before them run once, in :func:`frozen_states`."""

    def __init__(self):
        super().__init__()
        dino = pretrained(IMAGE_ENCODER)
        parts = nn.Sequential(*dino.encoder.layer[-TUNED_BLOCKS:], dino.layernorm)
        self.blocks = copy.deepcopy(parts).train()

    def forward(self, states):
        return self.blocks(states.float())[:, 0]


class ImageBlocks(ImageEncoder):
    """The same function in half the time on a CPU."""

    def __init__(self):
        super().__init__()
        for block in self.blocks[:-1]:
            block.attention.config._attn_implementation = "eager"
        # Only the class token is used, so the last perceptron can skip the others.
        self.blocks[-2].norm2.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])


@torch.no_grad()
def frozen_tokens(ids):
    """The states that the tuned blocks take, which are zero for padding."""
    bert, parts = pretrained(TEXT_ENCODER), []
    for rows in ids.split(64):
        with torch.autocast("cpu", torch.bfloat16):
            states = bert.embeddings(rows)
            for block in bert.encoder.layer[:-TUNED_BLOCKS]:
                states = block(states, (rows > 0)[:, None, None])
        parts.append((states * (rows > 0)[..., None]).half())
    return torch.cat(parts)


@torch.no_grad()
def frozen_states(files):
    dino, parts = pretrained(IMAGE_ENCODER), []
    frozen = nn.Sequential(dino.embeddings, *dino.encoder.layer[:-TUNED_BLOCKS])
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    for start in range(0, len(files), 32):
        images = [Image.open(file).convert("RGB") for file in files[start : start + 32]]
        pixels = np.stack([image.resize((PIXELS, PIXELS), Image.BICUBIC) for image in images])
        pixels = ((torch.from_numpy(pixels) / 255 - mean) / deviation).permute(0, 3, 1, 2)
        with torch.autocast("cpu", torch.bfloat16):
            parts.append(frozen(pixels).half())
    return torch.cat(parts)


def table_of(name):
    """A set's ``item`` (a text or a file), ``target`` and ``split``."""
    if name in IMAGE_SETS:
        files = sorted((IMAGES / name).glob("*/*/*.*g"))
        rows = [(file, file.parent.name, file.parent.parent.name) for file in files]
        return pd.DataFrame(rows, columns=["item", "target", "split"])
    table = pd.read_parquet(DATA / "text" / f"{name}.parquet").rename(columns={"text": "item"})
    if name == "goemotions":
        table = table[table.target.map(len) == 1].explode("target")
    return table


def long_tail(name, train, rng):
    """The rows to train on. Which classes are rare differs from seed to seed, where it can."""
    if name not in TAILS:
        return train.sample(min(4 * len(train) // 5, 10_000), random_state=rng)  # the rest validate
    by_class = [rows for _, rows in train.groupby("target")]
    by_class = sorted(
        (by_class[i] for i in rng.permutation(len(by_class))), key=lambda rows: -min(len(rows), 150)
    )
    sizes = np.geomspace(*TAILS[name], len(by_class)).round().astype(int)
    return pd.concat(
        rows.sample(min(size, len(rows)), random_state=rng)
        for rows, size in zip(by_class, sizes, strict=True)
    )


def load(name, seed, whole):
    """The training, validation and test ``(x, y)`` of one long tail. Only seed 0 validates."""
    table, rng = table_of(name), np.random.default_rng(seed)
    table["y"] = np.unique(table.target, return_inverse=True)[1]
    train, test = long_tail(name, table[table.split == "train"], rng), table[table.split == "test"]
    spare = table[table.split != "test"].drop(train.index).sample(frac=1, random_state=rng)
    most = SCORED_ROWS // table.y.nunique()
    test = test.groupby("y").head(most) if name in IMAGE_SETS else test

    validation = spare.groupby("y").head(most) if seed == 0 else spare[:1]
    parts = train, validation, test
    return [
        (inputs(name, tuple(rows.item), whole), torch.tensor(rows.y.to_numpy())) for rows in parts
    ]


@lru_cache(3)  # the test rows serve every seed
def inputs(name, items, whole):
    if name in IMAGE_SETS:
        return frozen_states(items)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_ENCODER)
    options = {"max_length": TOKENS, "truncation": True, "padding": "max_length"}
    ids = tokenizer(list(items), return_tensors="pt", **options).input_ids
    return ids if whole else frozen_tokens(ids)


def encoder(name, whole):
    """With ``whole``, all of the text encoder is trained, and no work is saved on images."""
    if name in IMAGE_SETS:
        return ImageEncoder() if whole else ImageBlocks()
    return TextEncoder(pretrained(TEXT_ENCODER)) if whole else TextBlocks()
