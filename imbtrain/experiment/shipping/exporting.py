"""A run as a program that needs only torch."""

import math

import torch
from torch import Tensor, nn

from imbtrain.decision import BestThreshold, Budget, Decider, MinExpectedCost, RecallFloor
from imbtrain.experiment.scorer import Scorer


class _AsActions(nn.Module):
    """From the class that a threshold picks to the action that it calls for."""

    def __init__(self, plain_actions: list[int]) -> None:
        super().__init__()
        self.actions = nn.Buffer(torch.tensor(plain_actions))

    def forward(self, classes: Tensor) -> Tensor:
        return self.actions[classes]


def exported(run: Scorer) -> torch.export.ExportedProgram:
    schema = run.schema
    if not (run.spec.calibrated and schema.encoder.width):
        raise ValueError(
            "Only a run of a table, with probabilities, can be exported whole. Pass run.model to "
            "torch.export, or to a Decider."
        )
    like = run.calibrator.bias
    x, rule, own_costs = like.new_zeros(1, schema.encoder.width), run.rule, None
    if isinstance(rule, BestThreshold | RecallFloor):
        rule = nn.Sequential(rule, _AsActions(schema.plain_actions))
    else:
        costs = None if schema.costs.columns else schema.costs.matrix()
        if costs is None:
            own_costs = like.new_zeros(1, len(run.actions), len(schema.classes))
        if isinstance(rule, Budget):
            rule = Budget(costs, action=run.scarce_action(math.inf) or 0, limit=rule.limit)
        else:
            rule = MinExpectedCost(costs)
    decider = Decider(run.model, run.calibrator, rule.to(like.device))
    return decider.export(x, cost_by_action=own_costs)
