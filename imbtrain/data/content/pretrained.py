"""A pretrained network, from texts or image files to one vector each."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from imbtrain.data.content import hub
from imbtrain.data.content.images import read_pixels
from imbtrain.data.content.items import Kind
from imbtrain.devices import moved

TOKENS = 256
# The weight of a transformer's patches beside its first token. They help with small defects, and at
# full weight they blur whole objects.
_DETAILS = 1 / 3
_LETTERS_A_TOKEN = 20  # generously, so that a whole book is not tokenized
# In one pass on a CPU, which is fastest while the activations stay in its cache.
_TOKENS_AT_ONCE, _IMAGES_AT_ONCE, _GPU_ROOM = 2048, 4, 32


class Batch(NamedTuple):
    """The network's inputs for the items at ``places``."""

    places: list[int]
    inputs: dict[str, Tensor]


class Pretrained(nn.Module):
    """Its vectors have a mean square of 1.

    Args:
        size: The most tokens of a text, or the side of an image. None is what suits the model.
    """

    def __init__(self, kind: Kind, name: str, revision: str, size: int | None) -> None:
        super().__init__()
        self.kind, (self.network, self.reader) = kind, hub.load(name, revision, kind)
        self.options: dict[str, bool] = {}
        if kind == "text":
            positions = getattr(self.network.config, "max_position_embeddings", None) or 10**6
            most = min(self.reader.model_max_length, positions)
            if size is not None and size > most:
                raise ValueError(f"encoder.max_tokens={size} is over {name}'s limit. Pass {most}.")
            self.size = size or min(TOKENS, most)
        else:
            usual = self.reader.get("crop_size") or self.reader.get("size") or 224
            self.size = size or (
                min(filter(None, usual.values())) if isinstance(usual, dict) else usual
            )
            if "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters:
                self.options["interpolate_pos_encoding"] = True

    def train(self, mode: bool = True) -> "Pretrained":
        """Dropout stays off, and batch norm keeps its statistics."""
        return super().train(False)

    def batches(self, items: list[str]) -> list[Batch]:
        """The part of the work that needs no network, and so can run beside it."""
        room = 1 if self.network.device.type == "cpu" else _GPU_ROOM
        if self.kind == "text":
            return _by_length(self.token_ids(items, self.size), room * _TOKENS_AT_ONCE)
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            pixels = np.stack(list(threads.map(partial(read_pixels, side=self.size), items)))
        parts = torch.arange(len(items)).split(room * _IMAGES_AT_ONCE)
        return [Batch(p.tolist(), {"pixel_values": torch.from_numpy(pixels)[p]}) for p in parts]

    def token_ids(self, texts: list[str], most: int) -> list[list[int]]:
        starts = [text[: most * _LETTERS_A_TOKEN] for text in texts]
        found = self.reader(starts, truncation=True, max_length=most, return_attention_mask=False)
        return [ids or [0] for ids in found["input_ids"]]

    def forward(self, batches: list[Batch]) -> Tensor:
        """The items' vectors in their own order, ``(N, width)``."""
        device = self.network.device
        vectors = [
            self._pooled({name: moved(part, device) for name, part in batch.inputs.items()})
            for batch in batches
        ]
        order = torch.tensor([place for batch in batches for place in batch.places]).argsort()
        return torch.cat(vectors)[moved(order, device)]

    def _pooled(self, inputs: dict[str, Any]) -> Tensor:
        if self.kind == "text":
            states = self.network(**inputs).last_hidden_state.float()
            vectors = (states * inputs["attention_mask"][..., None]).sum(1)
        else:
            pixels = self._normalised(inputs["pixel_values"])
            states = self.network(pixel_values=pixels, **self.options).last_hidden_state.float()
            if states.ndim == 4:
                vectors = states.mean((2, 3))
            else:
                whole, details = normalize(states[:, 0]), normalize(states[:, 1:].mean(1))
                vectors = torch.cat([whole, _DETAILS * details], 1)
        return normalize(vectors) * vectors.shape[1] ** 0.5

    def _normalised(self, pixels: Tensor) -> Tensor:
        mean, deviation = (
            moved(torch.tensor(self.reader.get(name) or 0.5), pixels.device)
            for name in ("image_mean", "image_std")
        )
        return ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2).to(self.network.dtype)


def _by_length(texts: list[list[int]], tokens: int) -> list[Batch]:
    """Batches of about so many ``tokens``, of texts so alike in length that little is padding."""
    groups: list[list[int]] = []
    for place in sorted(range(len(texts)), key=lambda place: -len(texts[place])):
        count, longest = (len(groups[-1]), len(texts[groups[-1][0]])) if groups else (1, tokens)
        is_unlike = 8 * count * longest >= tokens and 3 * len(texts[place]) < 2 * longest
        if (count + 1) * longest > tokens or is_unlike:
            groups.append([])
        groups[-1].append(place)
    batches = []
    for places in groups:
        lengths = np.array([len(texts[place]) for place in places])
        mask = np.arange(lengths[0]) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([texts[place] for place in places])
        inputs = {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(mask).long(),
        }
        batches.append(Batch(places, inputs))
    return batches
