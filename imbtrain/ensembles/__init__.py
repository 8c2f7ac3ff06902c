"""Ensembles of any network, the default models, and the decomposition of errors."""

from imbtrain.ensembles.bagging import Bagging, Stacking
from imbtrain.ensembles.base import Ensemble, HeldOut
from imbtrain.ensembles.boosting import AdaOUBoost, RUSBoost
from imbtrain.ensembles.decomposition import ErrorDecomposition, decompose_error
from imbtrain.ensembles.head import EmbeddingHead
from imbtrain.ensembles.table.model import TableModel

__all__ = [
    "AdaOUBoost",
    "Bagging",
    "EmbeddingHead",
    "Ensemble",
    "ErrorDecomposition",
    "HeldOut",
    "RUSBoost",
    "Stacking",
    "TableModel",
    "decompose_error",
]
