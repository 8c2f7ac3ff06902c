import importlib
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import dump_svmlight_file

import imbtrain as it
from tests.support import ROOT, payments, shared_file

FAMILIES = sorted({p.stem for p in (ROOT / "configs").glob("*.yaml")} - {"credit", "fraud"})


@pytest.mark.charts
@pytest.mark.parametrize("name", FAMILIES)
def test_every_config_runs_and_learns(name, imbtrain):
    runpy.run_path(str(ROOT / "examples/make_tables.py"))
    imbtrain(
        f"{'compare' if name == 'compare' else 'fit'} --config {ROOT}/configs/{name}.yaml --out run"
    )
    figures = json.loads(Path("run/metrics.json").read_text())
    assert figures["ap"] > 2 * figures["ap_chance"]


def test_the_credit_config_saves_with_per_row_costs(imbtrain):
    path = shared_file("credit_kaggle2011.parquet")
    imbtrain(
        f"fit --config {ROOT}/configs/credit.yaml --data.path {path} --out run "
        "--trainer.max_steps 300"
    )
    assert json.loads(Path("run/metrics.json").read_text())["decisions"]["savings"] > 0.45


def test_the_fraud_config_keeps_to_its_review_budget(imbtrain):
    table = payments(2000)
    table = table[["risk"]].assign(Class=1 * (table.label == "fraud"), Amount=table.amount)
    table.assign(Time=range(len(table))).to_csv("cards.csv", index=False)
    imbtrain(f"fit --config {ROOT}/configs/fraud.yaml --data.path cards.csv --out run")
    cells = json.loads(Path("run/metrics.json").read_text())["confusion"]
    assert sum(cell["rows"] for cell in cells if cell["action"] == "review") == 50


@pytest.mark.parametrize(
    "method",
    [
        *(
            f"--sampler {name}"
            for name in it.samplers.__all__
            if name.endswith("Sampler") and name != "EpochSampler"
        ),
        "--sampler UnderSampler --sampler.counts '{fine: 200}' --sampler.rows '{use: tomek_links}'",
        "--resampler '[{use: near_miss, ratio: 0.2, version: 3}, adasyn]'",
        "--network.hidden [8] --optimizer.lr 0.02 --data.drop shop --data.missing -999",
        "--loss BCEWithLogitsLoss --loss.pos_weight 3 --trainer.val_check_interval 25",
        "--callbacks EmbeddingADASYN --callbacks.k 3",
        "--loss LDAMLoss --network.use MLP --network.cosine true --callbacks DeferredReweighting",
        "--loss CrossEntropyLoss --optimizer SGD --optimizer.lr 0.1 --trainer.precision bf16-mixed",
        "--loss ClassBalancedLoss --trainer.logger '{use: CSVLogger, save_dir: logs}'",
        "--network Linear --optimizer Adam --optimizer.lr 0.05 --decision BestThreshold",
        *(
            f"--ensemble {name}"
            for name in ("TableModel", "Bagging", "RUSBoost", "AdaOUBoost", "Stacking")
        ),
    ],
)
def test_every_method_trains_and_its_saved_run_scores_the_same(method, imbtrain):
    figures = imbtrain.fit(f"{method} --data.test_path new.csv")
    assert figures["ap"] > 2 * figures["ap_chance"]
    assert figures["classes"]["fraud"]["mean_probability"] == pytest.approx(0.125, abs=0.04)
    outcome, _ = it.load_run("run").outcome_of_file("new.csv", it.data.DataOptions())
    assert outcome.figures()["decisions"] == figures["decisions"]


def test_the_resolved_config_repeats_the_run_from_anywhere(imbtrain, monkeypatch):
    Path("c.yaml").write_text("sampler: UnderSampler\ndata: {positive: fraud, missing: [-999]}")
    first = imbtrain.fit("--config c.yaml --sampler.ratio 0.5 --seed 3")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["sampler"]["ratio"] == 0.5
    monkeypatch.chdir("run")
    imbtrain("fit --config config.yaml")
    assert json.loads(Path("runs/train/metrics.json").read_text()) == first


def test_an_existing_run_is_replaced_only_when_asked(imbtrain):
    first = imbtrain.fit()
    Path("run/notes.txt").write_text("mine")
    assert "--overwrite" in imbtrain.fails(f"fit {imbtrain.quick} --out run --seed 1")
    assert "lable" in imbtrain.fails(
        f"fit {imbtrain.quick} --out run --overwrite --data.target lable"
    )
    assert json.loads(Path("run/metrics.json").read_text()) == first
    imbtrain("evaluate run new.csv")
    assert imbtrain.fit("--network MLP --seed 1 --overwrite") != first
    assert not Path("run/evaluation-new/metrics.json").exists()
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.path gone.csv", "no file at gone.csv"),
        ("--config gone.yaml", "gone.yaml"),
        ("--data.traget label", "data.traget"),
        ("--config unknown.yaml", "sampelr"),
        ("--config twice.yaml", "'seed' again on line 2"),
        ("--config bomb.yaml", "over a limit"),
        ("--config deep.yaml", "over a limit"),
        ("--data.target lable", "Did you mean 'label'"),
        ("--data.drop [rsik]", "Did you mean 'risk'"),
        ("--data.path one_class.csv", "only the class 'fine'"),
        ("--data.positive scam", "no class 'scam'"),
        ("--costs.fp 1", "both fp and fn"),
        ("--costs.fp 1 --costs.fn loss", "no column 'loss'"),
        ("--costs.fp 1 --costs.fn risk", "'risk' is empty in data row"),
        ("--costs.fp 1 --costs.fn [1,2]", "[1,2]"),
        ("--costs.actions '{a: [0, 1, 2], b: [1, 0, 2]}'", "3 costs, but there are 2 classes"),
        ("--data.target shop --costs.fp 1 --costs.fn 2", "for two classes"),
        ("--sampler UnderSamper", "Did you mean 'UnderSampler'"),
        ("--sampler UnderSampler --sampler.ration 1", "Did you mean 'ratio'"),
        ("--sampler UnderSampler --sampler.ratio 10", "ratio=10"),
        ("--sampler smote", "under resampler"),
        ("--network gone.Net", "cannot be imported"),
        ("--trainer.max_epoch 1", "Did you mean 'max_epochs'"),
        ("--ensemble Bagging --loss FocalLoss", "leave out loss"),
        ("--loss ExpectedCostLoss --decision BestThreshold", "argmax decides"),
        ("--network MLP --decision '{use: RecallFloor, recall: 0.99}'", "positives"),
        ("--decision '{use: Budget, limit: 3, per: week}'", "no column 'week'"),
        ("--patience 3", "patience is for one network"),
        ("--patience null --ensemble Bagging", "patience is for one network"),
        ("--data.val_size 0.3", "data.val_size is for one network"),
        ("--data.num_workers 1", "data.num_workers is for one network"),
        ("--trainer.val_check_interval 9", "trainer.val_check_interval is for one network"),
        ("--head head", "your own module"),
        ("--network MLP --head head", "your own module"),
        ("--ensemble.steps 20", "ensemble.steps and trainer.max_steps"),
        ("--ensemble.batch_size 9 --data.batch_size 8", "both set"),
        ("--data.test_size 0.3 --data.test_path new.csv", "both set"),
        ("--network MLP --data.val_size 0.3 --data.val_path new.csv", "both set"),
        ("--data.keep ref --data.drop ref", "both list 'ref'"),
        ("--data.sheet May", "data.sheet is for a workbook"),
        ("--datamodule gone.Data", "leave out data.path"),
    ],
)
def test_bad_input_ends_in_one_message_and_leaves_nothing(options, message, imbtrain):
    payments(50).assign(label="fine").to_csv("one_class.csv")
    Path("unknown.yaml").write_text("sampelr: UnderSampler")
    Path("twice.yaml").write_text("seed: 1\nseed: 2")
    Path("deep.yaml").write_text("trainer: " + "[" * 5000 + "]" * 5000)
    laughs = (f"k{i + 1}: &k{i + 1} [{', '.join([f'*k{i}'] * 9)}]" for i in range(12))
    Path("bomb.yaml").write_text("\n".join(["k0: &k0 [1]", *laughs]))
    before = set(Path().iterdir())
    error = imbtrain.fails(f"fit {imbtrain.quick} --out run {options}")
    assert message in error
    assert "TRACEBACK" not in error
    assert set(Path().iterdir()) == before


OWN = """
import lightning as L
from torch.utils.data import DataLoader, TensorDataset
from tests.support import PlainModule, blobs

class Module(PlainModule):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)

class Data(L.LightningDataModule):
    def loader(self, seed):
        return DataLoader(TensorDataset(*blobs([500, 50], seed=seed)), 64)
    def train_dataloader(self): return self.loader(0)
    def val_dataloader(self): return self.loader(1)
    def test_dataloader(self): return self.loader(2)

class Interrupt(L.Callback):
    armed = True
    def on_train_batch_start(self, trainer, *args):
        if self.armed and trainer.global_step == 120:
            raise KeyboardInterrupt
"""


@pytest.fixture
def own(imbtrain):
    Path("own_code.py").write_text(OWN)
    yield
    sys.modules.pop("own_code", None)


def test_own_classes_train_but_load_only_when_trusted(imbtrain, own):
    assert imbtrain.fit("--module own_code.Module --costs.fp 1 --costs.fn amount")["ap"] > 0.4
    del sys.modules["own_code"]
    assert "--trust" in imbtrain.fails("predict run new.csv")
    assert "own_code" not in sys.modules
    assert len(imbtrain("predict run new.csv --trust").out.splitlines()) == 401


@pytest.mark.parametrize(
    "model", ["--module tests.support.PlainModule", "--network.use MLP --network.in_features 6"]
)
def test_an_own_datamodule(model, imbtrain, own):
    imbtrain(f"fit --datamodule own_code.Data {model} --trainer.max_epochs 5 --out run")
    figures = json.loads(Path("run/metrics.json").read_text())
    assert figures["rows"] == 550
    assert figures["ap"] > 0.6
    assert "datamodule" in imbtrain.fails("predict run new.csv --trust")


def test_an_interrupted_run_resumes_to_the_same_result(imbtrain, own, monkeypatch):
    options = "--sampler OverSampler --callbacks own_code.Interrupt --trainer.max_steps 200"
    with pytest.raises(SystemExit):
        imbtrain.fit(options)
    assert not Path("run").exists()
    monkeypatch.setattr(sys.modules["own_code"].Interrupt, "armed", False)
    assert "Resuming" in imbtrain(f"fit {imbtrain.quick} --out run {options}").err
    assert json.loads(Path("run/metrics.json").read_text()) == imbtrain.fit(options, "whole")
    assert not list(Path().glob(".*"))


def test_the_callbacks_work_in_a_lightning_cli(imbtrain, own, monkeypatch):
    page = (ROOT / "docs/configs.md").read_text("utf-8")
    Path("c.yaml").write_text(page[page.index("trainer:\n  callbacks:") :].split("```")[0])
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "-c", "c.yaml", "--trainer.max_epochs=2"])
    code = importlib.import_module("own_code")
    cli = LightningCLI(code.PlainModule, code.Data, trainer_defaults={"accelerator": "cpu"})
    restored = it.Calibrate.from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert restored.costs == it.CostMatrix.binary(fp=1, fn=50)


def test_a_weight_column_restores_a_downsampled_logs_true_rate(imbtrain):
    table = payments(800)
    table.assign(w=np.where(table.label == "fine", 100, 1)).to_csv("train.csv", index=False)
    for index, method in enumerate(["--network MLP", ""]):
        fraud = imbtrain.fit(f"{method} --data.weight w", f"run{index}")["classes"]["fraud"]
        assert fraud["share"] == pytest.approx(1 / 701)
        assert fraud["mean_probability"] == pytest.approx(1 / 701, rel=0.7)


@pytest.mark.parametrize("method", ["", "--sampler SMOTESampler", "--resampler smote"])
def test_sparse_files(method, imbtrain):
    rng, y = np.random.default_rng(0), np.arange(600) % 6 == 0
    x = rng.poisson(0.02 + np.outer(y, np.arange(300) < 5))
    dump_svmlight_file(x, y, "t.svm")
    assert imbtrain.fit(f"{method} --data.path t.svm --data.target target")["ap"] > 0.6
    assert len(imbtrain("predict run t.svm").out.splitlines()) == 601


@pytest.mark.parametrize("model", ["", "--network MLP"])
@pytest.mark.parametrize("split", ["", "--data.group ref", "--data.time day"])
def test_parquet_streams_in_chunks(model, split, imbtrain, monkeypatch):
    monkeypatch.setattr("imbtrain.data.reading.parquet.CHUNK_CELLS", 6000)
    monkeypatch.setattr("imbtrain.data.streaming._SAMPLE_CELLS", 6000)
    payments(12_000).to_parquet("t.parquet")
    figures = imbtrain.fit(f"--data.path t.parquet --data.stream true {model} {split}")
    assert isinstance(it.load_run("run").model, it.MLP if model else it.ensembles.TableModel)
    assert figures["rows"] < 1000
    assert figures["ap"] > 0.5
    assert figures["classes"]["fraud"]["share"] == pytest.approx(0.125, abs=0.025)
    imbtrain("predict run t.parquet --out scored.parquet --carry ref")
    scored = pd.read_parquet("scored.parquet")
    assert scored.ref.tolist() == payments(12_000).ref.tolist()
    assert scored.p_fraud.mean() == pytest.approx(0.125, abs=0.025)


@pytest.mark.parametrize(
    "method", ["--resampler smote", "--resampler smote_enn", "--sampler SMOTESampler"]
)
def test_synthetic_rows_keep_categories_and_flags_whole(imbtrain, monkeypatch, method):
    fed, step = [], it.Classifier.training_step
    monkeypatch.setattr(
        it.Classifier, "training_step", lambda m, b, i: fed.append(b.x) or step(m, b, i)
    )
    imbtrain.fit(f"{method} --data.drop day")
    amounts, _, risk_is_missing, *shop = torch.cat(fed).T
    assert len(amounts.unique()) > 520  # more than the real rows have
    assert risk_is_missing.unique().tolist() == [0, 1]
    assert torch.stack(shop).unique(dim=1).equal(torch.eye(3).flip(0))
