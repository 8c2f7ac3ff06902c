"""Metrics that hold for rare events, however batches and ranks are cut."""

from imbtrain.metrics.costs import MeanCost, Savings

__all__ = ["MeanCost", "Savings"]
