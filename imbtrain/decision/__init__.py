"""From logits to probabilities, and from probabilities to actions."""

from imbtrain.decision.calibrator import Calibrator
from imbtrain.decision.expected_cost import MinExpectedCost

__all__ = ["Calibrator", "MinExpectedCost"]
