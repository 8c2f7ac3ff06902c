"""Neighbours and resampling as functions: tensors in, tensors out, on any device."""

from imbtrain.functional.neighbours import knn
from imbtrain.functional.oversampling import adasyn, smote
from imbtrain.functional.resampled import Resampled

__all__ = ["Resampled", "adasyn", "knn", "smote"]
