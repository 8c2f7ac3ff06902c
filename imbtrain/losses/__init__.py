"""Losses that replace ``nn.CrossEntropyLoss`` or ``nn.BCEWithLogitsLoss`` with no other edit."""

from imbtrain.losses.base import Loss
from imbtrain.losses.cosine import CosineHead
from imbtrain.losses.costs import CostLoss, CostWeightedCrossEntropy, ExpectedCostLoss
from imbtrain.losses.frequency import ClassBalancedLoss, FocalLoss, LDAMLoss, LogitAdjustedLoss

__all__ = [
    "ClassBalancedLoss",
    "CosineHead",
    "CostLoss",
    "CostWeightedCrossEntropy",
    "ExpectedCostLoss",
    "FocalLoss",
    "LDAMLoss",
    "LogitAdjustedLoss",
    "Loss",
]
