"""Choose the encoder for a table's texts, and the one for its images."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from imbtrain.checks import check_count
from imbtrain.data.content import hub, ngrams
from imbtrain.data.content.contents import Contents
from imbtrain.data.content.embedder import Embedder
from imbtrain.data.content.items import Kind, items_of
from imbtrain.data.content.pretrained import Batch, Pretrained
from imbtrain.data.table import Table, suggest

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
IMAGES = "facebook/dinov2-small"
_SAMPLE = 1000
_SIZES = {"text": "max_tokens", "image": "image_size"}


@dataclass(frozen=True)
class EncoderOptions:
    """The keys of a config's ``encoder``. A name is as ``org/model@revision``, or a folder.

    Attributes:
        use: The name of the encoder, where there is only text or only images.
        device: Where the Trainer was told to run, if anywhere.
    """

    use: str | None = None
    text: str | None = None
    image: str | None = None
    max_tokens: int | None = None
    image_size: int | None = None
    device: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any] | str | None, accelerator: object) -> "EncoderOptions":
        settings = {"use": given} if isinstance(given, str) else dict(given or {})
        known = [field.name for field in fields(cls)][:-1]
        for key in settings.keys() - known:
            raise ValueError(f"encoder has no setting {key!r}. {suggest(key, known)}")
        for key in filter(lambda key: settings.get(key) is not None, _SIZES.values()):
            check_count(settings[key], f"encoder.{key}")
        return cls(**settings, device=str(accelerator) if accelerator in ("cpu", "mps") else None)

    def check(self, kinds: set[Kind]) -> None:
        """Refuse what a table with these ``kinds`` of columns would not use."""
        if self.use and not kinds:
            raise ValueError(
                "encoder is set, but no column is read as text or images. Name one in data.text or "
                "data.image."
            )
        if self.use and (len(kinds) > 1 or self.text or self.image):
            raise ValueError(
                f"encoder names {self.use} for no one kind of column. Set encoder.text or "
                "encoder.image instead."
            )
        for kind in _SIZES.keys() - kinds:
            for key in (key for key in (kind, _SIZES[kind]) if getattr(self, key)):
                raise ValueError(
                    f"encoder.{key} is set, but data.{kind} names no column. Name one."
                )


NO_OPTIONS = EncoderOptions()


def chosen(
    options: EncoderOptions, contents: dict[str, Kind], table: Table, notes: list[str]
) -> Contents:
    """An encoder for each kind of column. What the user should know is added to ``notes``."""
    options.check(set(contents.values()))
    if not contents:
        return Contents()
    embedders = {}
    sample = table.take(np.arange(0, len(table), 1 + len(table) // _SAMPLE))
    for kind in dict.fromkeys(contents.values()):
        names = [name for name in contents if contents[name] == kind == "text"]
        texts = [text for name in names for text in items_of(sample, name, kind).values if text]
        given, size = options.use or getattr(options, kind), getattr(options, _SIZES[kind])
        name = str(given or _default(kind, texts))
        if (kind, name) == ("text", ngrams.NAME):
            if size:
                raise ValueError("encoder.max_tokens is for a pretrained encoder. Leave it out.")
            embedders[kind] = Embedder(kind, name, "", 0, ngrams.WIDTH)
            notes += [
                "Text is read as hashed n-grams. A pretrained encoder does better, above all on "
                f"rare classes, and needs the transformers package. {hub.INSTALL}"
            ] * (not given)
            continue
        embedder, model = _probed(kind, *hub.located(name), size)
        embedders[kind] = replace(embedder, device=options.device)
        lengths = map(len, model.token_ids(texts, model.size + 1)) if texts else [0]
        if (cut := np.mean([length > model.size for length in lengths])) >= 0.05:
            notes.append(
                f"About {cut:.0%} of the texts are cut after {model.size} tokens. Raise "
                "encoder.max_tokens if their ends matter."
            )
    return Contents(contents, embedders)


def _default(kind: Kind, texts: list[str]) -> str:
    if kind == "image":
        return IMAGES
    if not hub.has_transformers():
        return ngrams.NAME
    return ENGLISH if is_english(texts) else MULTILINGUAL


def is_english(texts: list[str]) -> bool:
    """Whether nearly all the letters are ASCII, and most texts have English's commonest words."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # slow to import

    letters = [letter for text in texts for letter in text[:200] if letter.isalpha()]
    worded = [own for text in texts if len(own := re.findall(r"\w+", text[:1000].lower())) >= 4]
    shares = np.array([np.mean([word in ENGLISH_STOP_WORDS for word in own]) for own in worded])
    is_ascii = sum(map(str.isascii, letters)) >= 0.98 * len(letters)
    return bool(is_ascii and (shares >= 0.15).sum() >= 0.85 * len(shares))


@lru_cache(2)
def _probed(kind: Kind, name: str, revision: str, size: int | None) -> tuple[Embedder, Pretrained]:
    model = Pretrained(kind, name, revision, size)
    blank = torch.zeros(1, model.size, model.size, 3, dtype=torch.uint8)
    batches = model.batches(["a"]) if kind == "text" else [Batch([0], {"pixel_values": blank})]
    try:
        width = model(batches).shape[1]
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The encoder {name} cannot embed {kind}s of size {model.size}: {error} Name another, "
            f"or change encoder.{_SIZES[kind]}."
        ) from error
    del model.network  # only its tokenizer is of further use
    return Embedder(kind, name, revision, model.size, width), model
