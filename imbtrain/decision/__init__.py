"""From logits to probabilities, and from probabilities to actions."""

from imbtrain.decision.calibrator import Calibrator
from imbtrain.decision.decider import Decider
from imbtrain.decision.expected_cost import Budget, MinExpectedCost
from imbtrain.decision.thresholds import BestThreshold, RecallFloor

__all__ = ["BestThreshold", "Budget", "Calibrator", "Decider", "MinExpectedCost", "RecallFloor"]
