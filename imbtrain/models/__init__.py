"""A ready LightningModule, and networks for it."""

from imbtrain.models.classifier import Classifier
from imbtrain.models.mlp import MLP

__all__ = ["MLP", "Classifier"]
