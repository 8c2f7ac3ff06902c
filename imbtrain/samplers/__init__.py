"""Samplers that rebalance each epoch, and the datasets and loader that go with them."""

from imbtrain.samplers.base import EpochSampler
from imbtrain.samplers.by_class import BalancedSampler, OverSampler, UnderSampler
from imbtrain.samplers.cluster import ClusterSampler
from imbtrain.samplers.datasets import Interpolated
from imbtrain.samplers.embeddings import embed
from imbtrain.samplers.hard_negative import HardNegativeSampler
from imbtrain.samplers.loader import DataLoader
from imbtrain.samplers.stream import BalancedStream
from imbtrain.samplers.synthetic import ADASYNSampler, BorderlineSMOTESampler, SMOTESampler
from imbtrain.samplers.weighted import WeightedSampler

__all__ = [
    "ADASYNSampler",
    "BalancedSampler",
    "BalancedStream",
    "BorderlineSMOTESampler",
    "ClusterSampler",
    "DataLoader",
    "EpochSampler",
    "HardNegativeSampler",
    "Interpolated",
    "OverSampler",
    "SMOTESampler",
    "UnderSampler",
    "WeightedSampler",
    "embed",
]
