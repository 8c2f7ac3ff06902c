"""Encoders, their cache and their adapters."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from PIL import Image
from torch import nn

from imbtrain.data.content import embedder, hub
from imbtrain.data.content.adapters import Adapters, merge
from imbtrain.data.content.cache import open_cache
from imbtrain.data.content.choice import EncoderOptions, chosen
from imbtrain.data.content.pretrained import Pretrained
from imbtrain.data.options import FileOptions
from imbtrain.data.reading.frames import as_table


def embedded(values, kind, notes=None, **options):
    table = as_table(pd.DataFrame({"c": values}), FileOptions())
    contents = chosen(EncoderOptions(**options), {"c": kind}, table, [] if notes is None else notes)
    out = np.zeros((len(table), contents.widths["c"]), np.float32)
    contents.encode(table, out)
    return torch.from_numpy(out)


def test_texts_are_the_mean_of_their_tokens_whatever_their_batch(text_encoder, tickets):
    texts, notes = [*tickets(300).body[:299], "help " * 5000], []
    model, tokenizer = (
        kind.from_pretrained(text_encoder) for kind in (hf.AutoModel, hf.AutoTokenizer)
    )
    found = embedded(["", *texts], "text", notes, use=text_encoder)
    for row in (*range(0, 300, 17), 299):
        states = model(
            **tokenizer(texts[row], truncation=True, return_tensors="pt")
        ).last_hidden_state
        assert torch.cosine_similarity(found[1 + row], states[0].mean(0), 0) > 0.9995
    assert not found[0].any()
    assert not notes
    embedded(texts, "text", notes, use=text_encoder, max_tokens=8)
    assert "cut after 8 tokens" in notes[0]


def test_a_real_image_encoder_gives_what_transformers_does(tmp_path):
    pixels = np.kron(np.random.default_rng(0).integers(256, size=(7, 7, 3)), np.ones((32, 32, 1)))
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "a.png")
    x = (torch.tensor(pixels).float() / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    expected = hf.AutoModel.from_pretrained("facebook/dinov2-small")(x.permute(2, 0, 1)[None])
    found = embedded([tmp_path / "a.png"], "image")
    assert torch.cosine_similarity(found[:, :384], expected.pooler_output) > 0.995


def test_content_is_embedded_once_whatever_its_name(image_encoder, photos, tmp_path, monkeypatch):
    paths, seen = [tmp_path / file for file in photos(tmp_path / "a", (3, 0, 0), seed=5).scan], []
    batches = Pretrained.batches
    monkeypatch.setattr(
        Pretrained, "batches", lambda s, items: seen.extend(items) or batches(s, items)
    )
    first = embedded(paths + paths, "image", use=image_encoder)
    moved = shutil.copy(paths[0], tmp_path / "moved.png")
    assert embedded([moved, *paths[1:]], "image", use=image_encoder).equal(first[:3])
    assert len(seen) == 3
    Image.new("RGB", (9, 9), "pink").save(moved)
    assert not embedded([moved], "image", use=image_encoder).equal(first[:1])
    assert not embedded(paths, "image", use=image_encoder, image_size=32).equal(first[:3])


def test_the_cache_keeps_to_its_size_and_keeps_what_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("IMBTRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("IMBTRAIN_CACHE_GB", "0.001")
    for day in range(30):
        with open_cache() as cache:
            cache.now += day * 86_400
            cache.put({b"%d %d" % (day, row): bytes(800) for row in range(100)})
            assert list(cache.get([b"0 7"])) == [(b"0 7", bytes(800))]
    with open_cache() as cache:
        assert [key for key, _ in cache.get([b"0 8", b"1 7", b"29 7"])] == [b"29 7"]
    file = tmp_path / "embeddings.sqlite"
    assert file.stat().st_size < 1.2e6
    file.write_text("damaged" * 100)
    with pytest.raises(ValueError, match="Delete that file"), open_cache():
        pass


@pytest.mark.parametrize(("kind", "sizes"), [(nn.Linear, (5, 4)), (nn.Conv2d, (5, 4, 3, 2, 1))])
def test_merged_adapters_compute_what_attached_ones_do(kind, sizes):
    torch.manual_seed(0)
    plain, adapted = nn.Sequential(kind(*sizes)), nn.Sequential(kind(*sizes))
    plain.load_state_dict(adapted.state_dict())
    adapters, x = Adapters(adapted), torch.randn(2, 5, 5, 5)
    assert adapted(x).equal(plain(x))
    nn.init.normal_(adapters.each[0].up.weight)
    assert not torch.allclose(adapted(x), plain(x))
    merge(plain, adapters.factors())
    torch.testing.assert_close(plain(x), adapted(x))


def test_an_encoder_with_its_own_code_is_not_run(text_encoder, tmp_path):
    folder = shutil.copytree(text_encoder, tmp_path / "own")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="never runs"):
        embedded(["a"], "text", use=str(folder))
    assert not (tmp_path / "ran").exists()


def test_a_download_that_fails_names_the_model_and_the_remedy(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(ValueError, match=r"org/model could not be downloaded.*folder.*no route"):
        embedded(["a"], "text", use="org/model")


def test_an_encoder_of_the_wrong_kind_or_that_has_changed(text_encoder, photos, tmp_path):
    with pytest.raises(ValueError, match="does not read image"):
        embedded(
            [tmp_path / f for f in photos(tmp_path / "a", (1, 0, 0)).scan],
            "image",
            use=text_encoder,
        )
    folder = shutil.copytree(text_encoder, tmp_path / "copy")
    own = embedder.Embedder("text", *hub.located(str(folder)), 8, 32)
    assert own != replace(own, size=9)
    own.network()
    (folder / "vocab.txt").write_text("other")
    with pytest.raises(ValueError, match="gone or has changed"):
        own.network()
