"""Text and images with the defaults, against what people do by hand.

    IMBTRAIN_IMAGES=FOLDER python -m benchmarks.content [cifar heads finetune speed memory]

The parts share one new cache of embeddings, unless IMBTRAIN_CACHE names another.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from imblearn.over_sampling import SMOTE
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.model_selection import train_test_split

import imbtrain as it
from benchmarks.content_sets import IMAGES, TEXT, load
from benchmarks.runs import measure
from benchmarks.timing import print_header, print_row
from imbtrain.data.content import choice
from imbtrain.data.options import FileOptions
from imbtrain.data.reading.frames import as_table


def scores(labels, classes, decisions, probs):
    """Balanced accuracy and mean AP, in points."""
    shown = [1] if len(classes) == 2 else range(len(classes))
    ap = np.mean([average_precision_score(labels == classes[c], probs[:, c]) for c in shown])
    return 100 * np.array([balanced_accuracy_score(labels, decisions), ap])


def scores_of(model, x, labels):
    return scores(labels, model.classes_, model.predict(x), model.predict_proba(x))


def fitted(name, train, **settings):
    data = {"text" if name in TEXT else "image": "item"}
    return it.ImbalancedClassifier(data=data, **settings).fit(train[["item"]], train.target)


def tuned_regression(x, y):
    """Its C is the best of four on a quarter of the training rows."""
    known, held, labels, truth = train_test_split(x, y, stratify=y, random_state=0)
    models = [
        LogisticRegression(C=c / x.shape[1], class_weight="balanced") for c in (0.1, 1, 10, 100)
    ]
    best = max(
        models, key=lambda m: balanced_accuracy_score(truth, m.fit(known, labels).predict(held))
    )
    return best.fit(x, y)


def after_smote(x, y):
    """Classes grow to at most 3,000 rows, or goemotions would have 360,000."""
    sizes = y.value_counts()
    wanted = sizes.clip(lower=min(sizes.max(), 3000)).to_dict()
    smote = SMOTE(sampling_strategy=wanted, k_neighbors=min(5, sizes.min() - 1), random_state=0)
    return LogisticRegression(class_weight="balanced").fit(*smote.fit_resample(x, y))


PEERS = {
    "Class-weighted regression": lambda x, y: LogisticRegression(class_weight="balanced").fit(x, y),
    "SMOTE, then regression": after_smote,
    "Class-weighted, tuned": tuned_regression,
}


def heads(folder):
    print_header("BA / AP", "imbtrain", *PEERS)
    rows = []
    for name in TEXT + IMAGES:
        train, test, _ = load(name)
        model = fitted(name, train)
        x, new = (model.run_.encode(part).numpy() for part in (train, test))
        peers = [scores_of(peer(x, train.target), new, test.target) for peer in PEERS.values()]
        rows.append([scores_of(model, test, test.target), *peers])
        print_row(name, *("{:.1f} / {:.1f}".format(*own) for own in rows[-1]))
    print_row("Mean", *("{:.1f} / {:.1f}".format(*own) for own in np.mean(rows, 0)))


def finetune(folder):
    print_header("goemotions", "BA / AP", "Seconds to fit")
    train, test, _ = load("goemotions")
    for name, is_tuned in (("Frozen", False), ("Fine-tuned", True)):
        start = time.perf_counter()
        model = fitted("goemotions", train, finetune=is_tuned)
        seconds = time.perf_counter() - start
        print_row(name, "{:.1f} / {:.1f}".format(*scores_of(model, test, test.target)), seconds)


def cifar(folder):
    """One command, from two folders of photos to a report."""
    for split, rows in zip(("train", "test"), load("cifar100"), strict=False):
        for file in map(Path, rows.item):
            (own := folder / split / file.parent.name).mkdir(parents=True, exist_ok=True)
            (own / file.name).symlink_to(file.resolve())
    print_header("Command", "Seconds", "Peak MB", "Test AP")
    data = ["--data.path", folder / "train", "--data.test_path", folder / "test"]
    measure("`fit`, CIFAR-100-LT", "fit", *data, "--out", folder / "cifar")
    figures = json.loads((folder / "cifar/metrics.json").read_text())
    print(f"Accuracy: {figures['decisions']['recall']:.1%} on {figures['rows']:,} images.")


def speed(folder):
    """Each side embeds rows that are new to it, after a few others. Loading is left out."""
    texts = {name: load(name)[1].item.tolist() for name in ("banking77", "ohsumed")}
    sentences = SentenceTransformer(choice.ENGLISH, device="cpu")
    words = transformers.pipeline("feature-extraction", choice.ENGLISH, device="cpu")
    pictures = transformers.pipeline("image-feature-extraction", choice.IMAGES, device="cpu")
    text_peers = {
        "sentence-transformers": sentences.encode,
        "pipeline": lambda rows: words(rows, return_tensors=True, tokenize_kwargs=cut),
    }
    cut = {"truncation": True, "max_length": sentences.max_seq_length}
    cases = {
        "banking77": ("text", texts["banking77"][:2000], text_peers),
        "ohsumed": ("text", texts["ohsumed"][:200], text_peers),
        "tiles": (
            "image",
            load("tiles")[1].item.tolist()[:100],
            {"pipeline": lambda rows: pictures(rows, return_tensors=True)},
        ),
    }
    print_header("Rows a second", "imbtrain", *text_peers, "Least cosine to float32")
    for name, (kind, rows, peers) in cases.items():
        os.environ["IMBTRAIN_CACHE"], usual = str(folder / name), os.environ["IMBTRAIN_CACHE"]
        table = as_table(pd.DataFrame({"c": rows}), FileOptions())
        contents = choice.chosen(choice.EncoderOptions(device="cpu"), {"c": kind}, table, [])
        vectors, rates = np.zeros((len(rows), contents.widths["c"]), np.float32), {}

        def ours(own, contents=contents, vectors=vectors):
            contents.encode(as_table(pd.DataFrame({"c": own}), FileOptions()), vectors[: len(own)])

        for peer, call in ({"imbtrain": ours} | peers).items():
            call(rows[-8:])
            start = time.perf_counter()
            call(rows[:-8])
            rates[peer] = (len(rows) - 8) / (time.perf_counter() - start)
        exact = contents.embedders[kind].network()
        cosines = torch.cosine_similarity(
            exact(exact.batches(rows[:32])), torch.tensor(vectors[:32])
        )
        own = rates["imbtrain"]
        cells = (
            f"{rates[p]:.0f} ({own / rates[p]:.1f}x)" if p in rates else "" for p in text_peers
        )
        print_row(name, f"{own:.0f}", *cells, f"{cosines.min():.4f}")
        os.environ["IMBTRAIN_CACHE"] = usual


def memory(folder):
    """A tiny encoder of DINOv2's width stands in, since the real one would take over an hour."""
    config = {"hidden_size": 384, "num_hidden_layers": 1, "intermediate_size": 32, "image_size": 16}
    transformers.ViTModel(transformers.ViTConfig(**config)).save_pretrained(folder / "tiny")
    (folder / "tiny/preprocessor_config.json").write_text('{"size": 16}')
    print_header("Command", "Seconds", "Peak MB", "Test AP")
    rng, made, photos = np.random.default_rng(0), 0, folder / "photos"
    for count in (10_000, 100_000):
        for index in range(made, made := count):
            (own := photos / str(label := int(index % 50 == 0))).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(5 * label, 250, (16, 16, 3), np.uint8)
            Image.fromarray(pixels).save(own / f"{index}.bmp")
        run, encoder = folder / f"run-{count}", ["--encoder", folder / "tiny"]
        measure(f"`fit`, {count:,} images", "fit", "--data.path", photos, *encoder, "--out", run)
        measure(f"`predict`, {count:,} images", "predict", run, photos, "--out", f"{run}.csv")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cifar, heads, finetune, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("IMBTRAIN_CACHE", scratch)
        for part in parser.parse_args().parts:
            parts[part](Path(scratch))
