"""Ensembles of any network, and the default model for tables."""

from imbtrain.ensembles.bagging import Bagging
from imbtrain.ensembles.base import Ensemble
from imbtrain.ensembles.table import TableModel

__all__ = ["Bagging", "Ensemble", "TableModel"]
