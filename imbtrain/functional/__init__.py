"""Neighbours and resampling as functions: tensors in, tensors out."""

from imbtrain.functional.neighbours.knn import knn
from imbtrain.functional.resampling.cleaning import enn, smote_enn, smote_tomek, tomek_links
from imbtrain.functional.resampling.oversampling import (
    adasyn,
    borderline_smote,
    random_oversample,
    smote,
)
from imbtrain.functional.resampling.resampled import Resampled
from imbtrain.functional.resampling.undersampling import (
    cluster_undersample,
    distance_undersample,
    near_miss,
    random_undersample,
)

__all__ = [
    "Resampled",
    "adasyn",
    "borderline_smote",
    "cluster_undersample",
    "distance_undersample",
    "enn",
    "knn",
    "near_miss",
    "random_oversample",
    "random_undersample",
    "smote",
    "smote_enn",
    "smote_tomek",
    "tomek_links",
]
