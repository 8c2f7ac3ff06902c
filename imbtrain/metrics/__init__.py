"""Metrics that hold for rare events, however batches and ranks are cut."""

from imbtrain.functional.metrics.bootstrap import Interval, bootstrap
from imbtrain.metrics.classification import GMean, RareEventMetrics, RecallAtFPR, RecallAtPrecision
from imbtrain.metrics.costs import CostCurve, MeanCost, Savings

__all__ = [
    "CostCurve",
    "GMean",
    "Interval",
    "MeanCost",
    "RareEventMetrics",
    "RecallAtFPR",
    "RecallAtPrecision",
    "Savings",
    "bootstrap",
]
