"""Embed texts or images once, and from then on read them from the cache."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor

from imbtrain.data.content import ngrams
from imbtrain.data.content.adapters import merge
from imbtrain.data.content.cache import open_cache
from imbtrain.data.content.images import BrokenImageError, refusal
from imbtrain.data.content.items import Items, Kind
from imbtrain.data.content.pretrained import Pretrained
from imbtrain.devices import best_device, has_fast_bfloat16
from imbtrain.functional.tensors.memory import blocks

_METHOD = 1  # raise it when the same encoder would give other vectors, to pass over cached ones
_CHUNKS = {"text": 1024, "image": 128}


@dataclass(frozen=True, eq=False)
class Embedder:
    """Names an encoder exactly. The network is loaded only once something is not in the cache.

    Attributes:
        size: The most tokens of a text, or the side of an image.
        factors: What fine-tuning has changed.
        device: By default the best that there is.
    """

    kind: Kind
    name: str
    revision: str
    size: int
    width: int
    factors: dict[str, Tensor] = field(default_factory=dict)
    device: str | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Embedder) and (self.key, self.device) == (other.key, other.device)

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def key(self) -> bytes:
        digest = blake2b(repr((_METHOD, self.kind, self.name, self.revision, self.size)).encode())
        for name in sorted(self.factors):
            digest.update(self.factors[name].numpy().tobytes())
        return digest.digest()[:12]

    def network(self) -> Pretrained:
        """A new one, in float32 on the CPU."""
        model = Pretrained(self.kind, self.name, self.revision, self.size)
        merge(model.network, self.factors)
        return model

    def embed(self, items: Items, out: NDArray[np.float32]) -> None:
        """Fill ``out``, ``(N, width)``. The rows of empty cells are left as they are."""
        rows: dict[bytes, list[int]] = {}
        for row, digest in enumerate(items.digests):
            if digest:
                rows.setdefault(self.key + digest, []).append(row)
        with open_cache() as cache:
            for key, value in cache.get(list(rows)):
                out[rows.pop(key)] = np.frombuffer(value, np.float16)
            keys = list(rows)
            if self.kind == "text":
                keys.sort(key=lambda key: -len(items.values[rows[key][0]]))
            for block, vectors in self._computed([items.values[rows[key][0]] for key in keys]):
                cache.put(dict(zip(keys[block], map(bytes, vectors), strict=True)))
                for key, vector in zip(keys[block], vectors, strict=True):
                    out[rows[key]] = vector

    def _computed(self, values: list[str]) -> Iterator[tuple[slice, NDArray[np.float16]]]:
        chunks, console = list(blocks(len(values), _CHUNKS[self.kind])), Console(stderr=True)
        is_shown = len(chunks) > 1 and (console.is_terminal or console.is_jupyter)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=console, transient=True, disable=not is_shown) as progress:
            task = progress.add_task(f"Embedding {self.kind}s", total=len(values))
            vectors = self._vectors([values[chunk] for chunk in chunks])
            for chunk, own in zip(chunks, vectors, strict=True):
                yield chunk, own.astype(np.float16)
                progress.advance(task, len(own))

    def _vectors(self, chunks: list[list[str]]) -> Iterator[NDArray[np.float32]]:
        if self.name == ngrams.NAME or not chunks:
            yield from map(ngrams.hashed_ngrams, chunks)
            return
        model = _ready(self)
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(model.batches, chunks[0])
            for following in (*chunks[1:], None):
                try:
                    batches = coming.result()
                except BrokenImageError as error:
                    raise refusal([str(error)]) from error
                if following:
                    coming = reader.submit(model.batches, following)
                with torch.no_grad():
                    vectors = model(batches).cpu().numpy()
                if not np.isfinite(vectors).all():
                    raise ValueError(
                        f"The encoder {self.name} gave numbers that are not finite. If it was "
                        "fine-tuned, lower optimizer.lr. Otherwise name another."
                    )
                yield vectors


@lru_cache(2)
def _ready(embedder: Embedder) -> Pretrained:
    device = torch.device(embedder.device or best_device())
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    return embedder.network().to(device, dtype)
