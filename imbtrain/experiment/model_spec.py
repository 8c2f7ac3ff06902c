"""What a run's model is built from, before training and again when the run is loaded."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from imbtrain.experiment.components import build, foreign_names, prepare
from imbtrain.experiment.method import Spec


@dataclass
class ModelSpec:
    """The model and the decision rule, by name.

    Attributes:
        outputs: One for each class or, for a loss that scores actions, for each action.
        calibrated: False if the loss has built the costs into the scores, so that argmax decides.
    """

    in_features: int | None
    outputs: int
    calibrated: bool
    seed: int
    network: Spec | None
    module: Spec | None
    ensemble: Spec | None
    decision: Spec

    def model(self) -> nn.Module:
        supplied: dict[str, Any] = {"num_classes": self.outputs, "out_features": self.outputs}
        if self.in_features:
            supplied["in_features"] = self.in_features
        if self.module:
            return build(self.module, "module", supplied)
        network = prepare(self.network or "MLP", "network", supplied)
        if not self.ensemble:
            return network()
        return build(self.ensemble, "ensemble", supplied | {"network": network, "seed": self.seed})

    def foreign_names(self) -> list[str]:
        """What building it would import from outside imbtrain and torch."""
        specs = {
            role: getattr(self, role) for role in ("network", "module", "ensemble", "decision")
        }
        return [
            name
            for role, spec in specs.items()
            for name in foreign_names({"use": spec} if isinstance(spec, str) else spec, role)
        ]
