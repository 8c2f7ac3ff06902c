"""Oversampling in embedding space, in any training loop."""

from imbtrain.embedding.criterion import EmbeddingLoss

__all__ = ["EmbeddingLoss"]
