"""Find and load a pretrained model, by its name on Hugging Face's hub or from a folder."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from imbtrain.data.content.items import Kind

INSTALL = "Install it with pip install 'imbtrain[huggingface]'."
_INPUTS = {"text": "input_ids", "image": "pixel_values"}
_TOWERS = {"text": "text_model", "image": "vision_model"}
_MODEL_FILES = {".safetensors", ".bin", ".json", ".txt", ".model"}


def has_transformers() -> bool:
    return find_spec("transformers") is not None


def located(given: str) -> tuple[str, str]:
    """From ``name``, ``name@revision`` or a folder, to where it is and its exact revision."""
    if (folder := Path(given).expanduser()).is_dir():
        return str(folder.resolve()), _folder_revision(folder)
    name, _, revision = given.partition("@")
    with _loading(given):
        from huggingface_hub import hf_hub_download

        # The hub's cache keeps each commit's files in a folder of that name.
        return name, Path(
            hf_hub_download(name, "config.json", revision=revision or None)
        ).parent.name


def load(name: str, revision: str, kind: Kind) -> tuple[Any, Any]:
    """The network, and its tokenizer or the settings of its image processor."""
    options: dict[str, Any] = {"revision": revision}
    if Path(name).is_absolute():
        if not Path(name).is_dir() or _folder_revision(Path(name)) != revision:
            raise ValueError(
                f"The encoder that this run was trained on, in {name}, is gone or has changed. Put "
                "it back, or fit again."
            )
        options = {}
    with _loading(name) as hf:
        model, report = hf.AutoModel.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **options
        )
    model = getattr(model, _TOWERS[kind], model)  # as in CLIP
    if getattr(model.config, "is_encoder_decoder", False):
        model = model.get_encoder()
    if _INPUTS[kind] not in inspect.signature(model.forward).parameters:
        raise ValueError(f"The encoder {name} does not read {kind}. Name one that does.")
    for key in (key for key in report["missing_keys"] if "pooler" not in key):
        raise ValueError(f"The encoder {name} has no weights for {key}. Name another.")
    with _loading(name):
        if kind == "text":
            reader = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        else:
            reader = hf.ImageProcessingMixin.get_image_processor_dict(name, **options)[0]
    return model.float().eval().requires_grad_(False), reader


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """``transformers``, kept quiet. It would draw no weights at random but an unused pooler's."""
    if not has_transformers():
        raise ValueError(f"The encoder {name} needs the transformers package. {INSTALL}")
    import transformers

    logs = transformers.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield transformers
    except Exception as error:  # the hub's client raises those of its HTTP library too
        cause = " ".join(str(error).split())[:300]
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"The encoder {name} brings code of its own, which imbtrain never runs. Name one "
                "that transformers has built in."
            ) from error
        raise ValueError(
            f"The encoder {name} could not be downloaded or loaded. Check the name and the "
            f"network, or copy the model to a folder and name that. The cause: {cause}"
        ) from error
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def _folder_revision(folder: Path) -> str:
    files = sorted(file for file in folder.iterdir() if file.suffix in _MODEL_FILES)
    return _digest(tuple((file, file.stat().st_mtime_ns) for file in files))


@lru_cache
def _digest(stamped: tuple[tuple[Path, int], ...]) -> str:
    digest = sha256()
    for file, _ in stamped:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:40]
