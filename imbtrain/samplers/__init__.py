"""Samplers that rebalance each epoch, and the datasets and loader that go with them."""

from imbtrain.samplers.base import EpochSampler
from imbtrain.samplers.by_class import OverSampler, UnderSampler
from imbtrain.samplers.loader import DataLoader

__all__ = ["DataLoader", "EpochSampler", "OverSampler", "UnderSampler"]
