"""Text and images through the commands and the estimator."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, balanced_accuracy_score

import imbtrain as it
from imbtrain.data import CostOptions, DataOptions
from imbtrain.data.content.choice import EncoderOptions
from imbtrain.data.source import Source
from tests.support import blobs

QUICK = "--ensemble.steps 60 --ensemble.folds 2"
HEAD = {"steps": 60, "folds": 2}


def figures(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_folder_of_photos(imbtrain, photos, image_encoder, tmp_path):
    photos(tmp_path / "photos")
    new = photos(tmp_path / "new", (4, 3, 2), seed=1)
    imbtrain(f"fit --data.path photos --encoder {image_encoder} {QUICK} --out run")
    assert figures("run")["decisions"]["recall"] == 1
    imbtrain("predict run new --out scored.csv")
    scored = pd.read_csv("scored.csv")
    assert scored.file.tolist() == sorted(new.scan.str.removeprefix("new/"))
    assert (scored.decision == scored.file.str.split("/").str[0]).all()
    Path("new/rust/000.png").rename("new/crack/odd.png")
    imbtrain("evaluate run new --out plain")
    imbtrain("evaluate run new --show_mistakes --out shown")
    assert [m["where"] for m in figures("shown")["mistakes"]] == ["crack/odd.png"]
    assert "image/jpeg" in Path("shown/report.html").read_text()
    assert "image/jpeg" not in Path("plain/report.html").read_text() + str(figures("shown"))
    with pytest.raises(ValueError, match="was trained on"):
        imbtrain("evaluate run photos")
    imbtrain("fit --config run/config.yaml --out again")
    assert figures("again")["ap"] == figures("run")["ap"]


def test_a_broken_photo_stops_the_run_or_is_skipped(imbtrain, photos, image_encoder, tmp_path):
    photos(tmp_path / "photos")
    cut = Path("photos/sound/zzz.png")
    cut.write_bytes(Path("photos/sound/000.png").read_bytes()[:200])
    fit = f"fit --data.path photos --encoder {image_encoder} {QUICK} --out run"
    with pytest.raises(ValueError, match=r"zzz.png.*skip_broken"):
        imbtrain(fit)
    imbtrain(f"{fit} --data.skip_broken")
    assert "1 rows are skipped" in figures("run")["notes"][0]
    assert sum(it.load_run("run").schema.counts) == 60
    with pytest.warns(UserWarning, match="zzz.png"):
        imbtrain("predict run photos --data.skip_broken true --out scored.csv")
    scored = pd.read_csv("scored.csv", index_col="file")
    assert scored.index[scored.isna().any(axis=1)].tolist() == ["sound/zzz.png"]
    assert scored.loc["sound/zzz.png"].isna().all()


def test_a_test_image_that_is_cut_short_stops_the_run_before_it_trains(
    imbtrain, photos, image_encoder, tmp_path, monkeypatch
):
    photos(tmp_path / "train")
    photos(tmp_path / "test", (3, 3, 3), seed=1)
    Path("test/rust/cut.png").write_bytes(Path("test/rust/000.png").read_bytes()[:200])
    monkeypatch.delattr("imbtrain.experiment.fit.Fit.measured")
    with pytest.raises(ValueError, match=r"cut\.png"):
        imbtrain(f"fit --data.path train --data.test_path test --encoder {image_encoder}")


def test_a_mass_mailing_is_one_group_and_a_placeholder_is_none(tickets):
    table = tickets(1000).assign(size=np.random.default_rng(0).normal(size=1000))
    table.loc[:29, ["body", "team"]] = ["the server is down " * 5, "outage"]
    table.loc[30:129, "body"] = "no text was given with this ticket, which was opened by telephone"
    options = DataOptions(target="team", text="body")
    groups = Source.read(table, options, CostOptions(), 0, EncoderOptions("ngrams")).all.groups
    assert (len(set(groups[:30])), len(set(groups[30:130]))) == (1, 100)


def test_a_folder_of_splits_is_no_folder_of_classes(imbtrain, photos, tmp_path):
    for split in ("seg_train", "seg_test", "extra"):
        photos(tmp_path / "set" / split, (2, 2, 2))
    with pytest.raises(ValueError, match="are splits and not classes"):
        imbtrain("fit --data.path set")
    with pytest.raises(ValueError, match="fewer than two subfolders"):
        imbtrain("fit --data.path set/extra/rust")


def test_a_table_of_text_alone_and_its_mistakes(imbtrain, tickets, text_encoder):
    table = tickets(400).assign(ref=[f"T-{n}" for n in range(400)])
    table.to_csv("tickets.csv", index=False)
    imbtrain(
        f"fit --data.path tickets.csv --data.target team --encoder {text_encoder} {QUICK} --out run"
    )
    assert figures("run")["decisions"]["recall"] > 0.9
    new = tickets(60, seed=1)
    new.loc[4] = ["<script>alert(1)</script> " + "invoice refund card " * 3, "outage"]
    new.to_csv("new.csv", index=False)
    imbtrain("evaluate run new.csv --out plain")
    imbtrain("evaluate run new.csv --show_mistakes --out shown")
    assert figures("plain")["mistakes"][0]["where"] == "row 5"
    assert "alert(1)" not in Path("plain/report.html").read_text() + str(figures("shown"))
    assert "&lt;script&gt;alert(1)" in Path("shown/report.html").read_text()


def test_text_images_and_columns_each_add_what_they_know(
    tickets, photos, text_encoder, image_encoder, tmp_path
):
    scans = photos(tmp_path / "photos", (500, 100, 0)).sample(frac=1, random_state=0)
    table = tickets(600).assign(
        scan=[tmp_path / file for file in scans.scan],
        amount=np.random.default_rng(1).lognormal(3, 1, 600),
    )
    reasons = {"body": table.pop("team") == "login", "scan": scans.finding.to_numpy() == "rust"}
    reasons["amount"] = table.amount > 60
    y = np.any(list(reasons.values()), 0)
    table.loc[~y & (table.index % 9 == 0), ["body", "scan"]] = None
    model = it.ImbalancedClassifier(
        data={"text": "body", "image": "scan"},
        encoder={"text": text_encoder, "image": image_encoder},
        costs={"fp": 1, "fn": 1},
        ensemble={"folds": 3, "steps": 100},
    ).fit(table[:450], y[:450])
    flagged = pickle.loads(pickle.dumps(model)).predict(table)[450:]
    assert min(flagged[np.asarray(own)[450:]].mean() for own in reasons.values()) > 0.75
    assert flagged[~y[450:]].mean() < 0.1
    assert set(model.run_.explain(table[:2])) == set(reasons)
    model.save(tmp_path / "run")
    assert it.load_run(tmp_path / "run").predict(table).equals(model.run_.predict(table))


def test_beside_other_features_text_must_be_named(tickets):
    table = tickets(200).assign(amount=np.random.default_rng(0).normal(size=200))
    with pytest.warns(UserWarning, match=r"'body'\. List a column in data.text"):
        it.ImbalancedClassifier(ensemble=HEAD).fit(table.drop(columns="team"), table.team)


def test_without_transformers_text_is_hashed(tickets, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("imbtrain.data.content.hub.has_transformers", lambda: False)
    train, test = tickets(200), tickets(100, seed=1)
    with pytest.warns(UserWarning, match=r"hashed n-grams.*imbtrain\[huggingface\]"):
        model = it.ImbalancedClassifier(ensemble=HEAD).fit(train.body.tolist(), train.team)
    assert model.score(test.body.tolist(), test.team) > 0.95
    scans = photos(tmp_path / "photos")
    with pytest.raises(ValueError, match=r"imbtrain\[huggingface\]"):
        it.ImbalancedClassifier().fit([tmp_path / file for file in scans.scan], scans.finding)


def test_the_default_encoder_knows_words_that_it_was_not_trained_on():
    things = {"pet": ["dog", "cat", "puppy", "rabbit"], "car": ["truck", "sedan", "van", "engine"]}
    frames = ["I saw a {} today", "there is a {} in the yard", "we have a new {}", "it was her {}"]
    rows = [(f.format(word), label) for label in things for word in things[label] for f in frames]
    model = it.ImbalancedClassifier(ensemble=HEAD).fit(*map(list, zip(*rows, strict=True)))
    assert model.predict(["my kitten is ill", "his motorbike broke"]).tolist() == ["pet", "car"]
    assert re.fullmatch(
        "[0-9a-f]{40}", model.run_.schema.encoder.contents.embedders["text"].revision
    )


def test_copies_of_a_photo_stay_on_one_side_whatever_their_rows_say(
    photos, image_encoder, tmp_path
):
    table = photos(tmp_path / "photos")
    shutil.copytree(tmp_path / "photos", tmp_path / "again")
    table = pd.concat([table, table.replace("photos", "again", regex=True)], ignore_index=True)
    table.assign(age=np.random.default_rng(0).normal(size=120)).to_csv(
        tmp_path / "t.csv", index=False
    )
    options = DataOptions(path=str(tmp_path / "t.csv"), target="finding", image="scan")
    source = Source.read(options.path, options, CostOptions(), 0, EncoderOptions(image_encoder))
    train, test = source.test_split()
    assert set(train % 60).isdisjoint(test % 60)


def test_compare(imbtrain, tickets, text_encoder):
    tickets(300).to_csv("t.csv", index=False)
    methods = (
        "'{head: null, words: {encoder: ngrams, ensemble: EmbeddingHead}, tuned: {finetune: true}}'"
    )
    table = f"--data.path t.csv --data.target team --encoder {text_encoder}"
    imbtrain(f"compare {table} --methods {methods} --folds 2 --trainer.max_steps 20 --out methods")
    result = figures("methods")
    assert result["failed"] == {}
    assert len({method["ap"][0] for method in result["methods"]}) > 1
    assert {method["name"] for method in result["methods"]} == {"plain", "head", "words", "tuned"}


def in_order(rows, seed):
    """Only the order of two words tells the class, which the mean of the tokens hides."""
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < 0.2
    pairs = np.where(y, "card error", "error card")
    fillers = rng.choice(["the", "my", "is", "was", "help", "it"], (rows, 4))
    return pd.DataFrame(
        {"t": [" ".join([p, *f]) for p, f in zip(pairs, fillers, strict=True)], "y": y}
    )


def test_finetuning_learns_what_the_frozen_encoder_cannot(text_encoder, tmp_path):
    train, test = in_order(500, 0), in_order(300, 1)
    shared = {"encoder": text_encoder, "data": {"target": "y", "text": "t"}}
    frozen = it.ImbalancedClassifier(network={"hidden": []}, trainer={"max_steps": 150}, **shared)
    tuned = it.ImbalancedClassifier(
        finetune=True, optimizer={"lr": 0.01}, trainer={"max_steps": 150}, **shared
    )
    before, after = (m.fit(train).score(test, test.y) for m in (frozen, tuned))
    assert after > max(0.95, before + 0.1)
    tuned.save(tmp_path / "run")
    assert it.load_run(tmp_path / "run").predict(test).equals(tuned.run_.predict(test))
    assert frozen.score(test, test.y) == before


@pytest.mark.parametrize(
    "method",
    [
        "",
        "--sampler BalancedSampler --loss FocalLoss --trainer.precision 32-true",
        "--sampler HardNegativeSampler --callbacks EmbeddingSpread",
        "--resampler random_undersample --network MLP",
    ],
)
def test_finetuning_takes_a_configs_parts(
    method, imbtrain, photos, image_encoder, device, tmp_path
):
    photos(tmp_path / "photos")
    trainer = f"--trainer.max_steps 30 --trainer.accelerator {device.type} --optimizer.lr 0.01"
    imbtrain(
        f"fit --data.path photos --encoder {image_encoder} --finetune {method} {trainer} --out run"
    )
    assert figures("run")["decisions"]["recall"] > 0.8
    assert "fine-tuned" in figures("run")["setup"]["Encoder of images"]


def test_finetuning_on_two_processes(tickets, text_encoder, tmp_path):
    tickets(300).to_csv(tmp_path / "t.csv", index=False)
    options = (
        f"--data.path t.csv --data.target team --encoder {text_encoder} --finetune true --out run"
    )
    trainer = "--trainer.devices 2 --trainer.accelerator cpu --trainer.max_steps 40"
    command = [sys.executable, "-m", "imbtrain", "fit", *f"{options} {trainer}".split()]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    assert figures(tmp_path / "run")["decisions"]["recall"] > 0.85


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"finetune": True, "sampler": "SMOTESampler"}, "makes up rows"),
        ({"finetune": True, "resampler": "smote"}, "makes up rows"),
        ({"finetune": True, "ensemble": "Bagging"}, "leave out ensemble"),
        ({"finetune": True, "encoder": "ngrams"}, "needs a pretrained encoder"),
        ({"encoder": {"image_size": 64}}, "data.image names no column"),
        ({"encoder": {"token": 5}}, "no setting 'token'"),
        ({"data": {"text": "body", "drop": "body"}}, "both name 'body'"),
        ({"data": {"categorical": "body"}}, "no column is read as text"),
        ({"data": {"skip_broken": True}}, "is for images"),
    ],
)
def test_a_setting_is_used_or_refused(settings, message, tickets, text_encoder):
    table = tickets(200)
    with pytest.raises(ValueError, match=message):
        it.ImbalancedClassifier(**{"encoder": text_encoder} | settings).fit(
            table[["body"]], table.team
        )


def test_the_head_matches_a_tuned_regression_and_is_calibrated_down_to_two_rows():
    sizes = np.geomspace(200, 2, 12).round().astype(int).tolist()
    x, y = blobs(sizes, 48, spread=0.45)
    new, labels = blobs([30 * size for size in sizes], 48, spread=0.45, seed=1)
    probs = it.EmbeddingHead(48, 12, seed=0).fit(x, y).predict_proba(new)
    shares = y.bincount() / len(y)
    peers = [LogisticRegression(C=c, class_weight="balanced").fit(x, y) for c in (0.01, 0.1, 1)]
    best = max(balanced_accuracy_score(labels, peer.predict(new)) for peer in peers)
    assert balanced_accuracy_score(labels, (probs / shares).argmax(1)) > best - 0.01
    assert (probs.mean(0) / shares).log().abs().max() < np.log(2.5)
    assert abs(probs.amax(1).mean() - (probs.argmax(1) == labels).float().mean()) < 0.05
    rarest = torch.as_tensor(labels == 11)
    assert average_precision_score(rarest, probs[:, 11]) > 10 * shares[11]
