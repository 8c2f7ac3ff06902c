"""The named methods."""

from typing import Any, get_args

from imbtrain.callbacks.embedding.callback import EmbeddingOversampling
from imbtrain.callbacks.embedding.mixup import MixupRecipe
from imbtrain.callbacks.embedding.neighbourhood import Metric
from imbtrain.callbacks.embedding.smote import AnchorRule, Cleaning, SmoteRecipe
from imbtrain.checks import check_choice, check_count
from imbtrain.functional.rules import adasyn_weights, borderline_weights
from imbtrain.functional.weights import check_range


class EmbeddingSMOTE(EmbeddingOversampling):
    """SMOTE on the inputs of a model's head, in every training step.

    A synthetic row lies between a row of the batch and one of its ``k`` nearest recent classmates.

    Args:
        head: The submodule that turns embeddings into logits. By default, the output ``nn.Linear``.
        ratio: Lift each class to at least this share of the largest.
        k: Neighbours to choose a partner from; all there are, while the bank holds fewer.
        weight: Of the synthetic loss, relative to the real one. At 0 only the offset is left.
        rows: Synthetic rows a step.
        metric: How neighbours are found.
        clean: Remove synthetic rows that their neighbours outvote, or that are in a Tomek link.
        guard: Remove those with a parent that lies deep among other classes.
        options: Those of :class:`EmbeddingOversampling`.

    Reference:
        Chawla et al. (2002), SMOTE: Synthetic Minority Over-sampling Technique, JAIR.
    """

    _anchor_rule: AnchorRule | None = None

    def __init__(
        self,
        head: str | None = None,
        ratio: float = 1.0,
        k: int = 5,
        *,
        weight: float = 0.25,
        rows: int = 64,
        metric: Metric = "euclidean",
        clean: Cleaning | None = None,
        guard: bool = False,
        **options: Any,
    ) -> None:
        check_choice(metric, "metric", get_args(Metric))
        check_choice(clean, "clean", [None, *get_args(Cleaning)])
        recipe = SmoteRecipe(
            check_count(k, "k"),
            check_count(rows, "rows", 2),
            metric,
            guard,
            clean,
            type(self)._anchor_rule,
        )
        super().__init__(recipe, head, ratio, weight, **options)
        if k > self.bank_size:
            raise ValueError(f"k={k} is over bank_size={self.bank_size}. Raise bank_size.")


class EmbeddingBorderlineSMOTE(EmbeddingSMOTE):
    """:class:`EmbeddingSMOTE` on the anchors in danger.

    Those have half or more, but not all, of their ten nearest neighbours in other classes.

    Reference:
        Han, Wang and Mao (2005), Borderline-SMOTE, ICIC.
    """

    _anchor_rule = staticmethod(borderline_weights)


class EmbeddingADASYN(EmbeddingSMOTE):
    """:class:`EmbeddingSMOTE` that weighs an anchor by the share of other classes around it.

    Reference:
        He et al. (2008), ADASYN: Adaptive Synthetic Sampling Approach, IJCNN.
    """

    _anchor_rule = staticmethod(adasyn_weights)


class EmbeddingMixup(EmbeddingOversampling):
    """Blends rows of any two classes and their labels, and lends them common classes' variance.

    Anchors lean towards the batch's rare classes; partners are any of its rows. To each blend is
    added a third row's deviation from the mean of its class.

    Args:
        head: The submodule that turns embeddings into logits. By default, the output ``nn.Linear``.
        ratio: Lift each class to at least this share of the largest.
        spread: The factor on the borrowed deviation. At 0 the rows are plain blends.
        weight: Of the synthetic loss, relative to the real one.
        rows: Synthetic rows a step.
        options: Those of :class:`EmbeddingOversampling`.

    Reference:
        Verma et al. (2019), Manifold Mixup, ICML.
    """

    def __init__(
        self,
        head: str | None = None,
        ratio: float = 1.0,
        *,
        spread: float = 1.0,
        weight: float = 1.0,
        rows: int = 128,
        **options: Any,
    ) -> None:
        recipe = MixupRecipe(check_count(rows, "rows", 2), check_range(spread, "spread"))
        super().__init__(recipe, head, ratio, weight, **options)
