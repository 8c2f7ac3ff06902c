"""Oversampling in embedding space, inside the training loop of an unedited LightningModule."""

from imbtrain.callbacks.embedding.methods import (
    EmbeddingADASYN,
    EmbeddingBorderlineSMOTE,
    EmbeddingMixup,
    EmbeddingSMOTE,
)

__all__ = ["EmbeddingADASYN", "EmbeddingBorderlineSMOTE", "EmbeddingMixup", "EmbeddingSMOTE"]
