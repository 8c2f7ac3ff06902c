"""The named methods, which differ in how they weigh anchors."""

from imbtrain.callbacks.embedding.callback import EmbeddingOversampling
from imbtrain.functional.rules import adasyn_weights, borderline_weights


class EmbeddingSMOTE(EmbeddingOversampling):
    """SMOTE (Chawla et al., 2002) on a head's inputs: all rows of a class are anchors alike."""


class EmbeddingBorderlineSMOTE(EmbeddingOversampling):
    """Borderline-SMOTE (Han et al., 2005): anchors have half or more, but not all, of their
    neighbours in other classes."""

    anchor_weights = staticmethod(borderline_weights)


class EmbeddingADASYN(EmbeddingOversampling):
    """ADASYN (He et al., 2008): an anchor counts by the share of other classes around it."""

    anchor_weights = staticmethod(adasyn_weights)
