"""The named methods of embedding oversampling, as callbacks."""

from torch import nn

from imbtrain.batches import LabelSource
from imbtrain.callbacks.oversampling import EmbeddingOversampling
from imbtrain.checks import IGNORE_INDEX
from imbtrain.embedding.neighbourhood import Metric
from imbtrain.embedding.settings import Method, Settings
from imbtrain.embedding.smote import Cleaning


class EmbeddingSMOTE(EmbeddingOversampling):
    """SMOTE on the inputs of a model's head, beside the module's own loss.

    A synthetic row lies between an embedding and one of its ``k`` nearest recent ones of its class.
    :class:`EmbeddingLoss` says how such rows train the head.

    Args:
        head: The name of the submodule that turns embeddings into logits. By default, the
            ``nn.Linear`` that feeds no other in the first step.
        ratio: Lift each class to at least this share of the largest.
        weight: Of the synthetic loss, relative to the real one. At 0 only the offset is left.
        rows: Synthetic rows a step. At 0 the head is refitted to real rows alone.
        k: Neighbours to choose a partner from; all there are, while the bank holds fewer.
        metric: ``"euclidean"`` or ``"cosine"``, to find neighbours by.
        clean: ``"enn"`` or ``"tomek"``, to remove synthetic rows by that rule.
        guard: Remove those with a parent that lies deep among other classes.
        refit: If False, or if the head is frozen, tied or does not end in a plain ``nn.Linear``,
            it is never written to. Synthetic rows then join each training step instead.
        warmup: Batches before the first synthetic rows or refit. The offset does not wait.
        loss: For the synthetic rows, in place of cross-entropy. It gets ``(rows, C)`` logits and
            class indices, and must treat all classes alike.
        bank_size: Embeddings kept for each class. By default 64, and up to 256 with few classes.
        labels: Their key or position in the batch, or a function of the batch.
        ignore_index: Rows with this label are passed over.
        seed: By default a new one from torch's global generator.

    Reference:
        Chawla et al. (2002), SMOTE: Synthetic Minority Over-sampling Technique, JAIR.
    """

    _method: Method = "smote"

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
        refit: bool = True,
        warmup: int = 0,
        loss: nn.Module | None = None,
        bank_size: int | None = None,
        labels: LabelSource = None,
        ignore_index: int = IGNORE_INDEX,
        seed: int | None = None,
    ) -> None:
        settings = Settings(
            self._method, ratio, weight, rows, refit, k, metric, clean, guard,
            warmup=warmup, loss=loss, bank_size=bank_size, ignore_index=ignore_index, seed=seed,
        )  # fmt: skip
        super().__init__(head, labels, settings)


class EmbeddingBorderlineSMOTE(EmbeddingSMOTE):
    """:class:`EmbeddingSMOTE` on the anchors in danger.

    Those have half or more, but not all, of their ten nearest neighbours in other classes.

    Reference:
        Han, Wang and Mao (2005), Borderline-SMOTE, ICIC.
    """

    _method = "borderline"


class EmbeddingADASYN(EmbeddingSMOTE):
    """:class:`EmbeddingSMOTE` that weighs an anchor by the share of other classes around it.

    Reference:
        He et al. (2008), ADASYN: Adaptive Synthetic Sampling Approach, IJCNN.
    """

    _method = "adasyn"


class EmbeddingMixup(EmbeddingOversampling):
    """Blends embeddings of any two classes and their labels, and lends them other rows' spread.

    Anchors lean towards the rare classes; partners are any rows. To each blend is added a third
    row's deviation from the mean of its class.

    Args:
        head: The name of the submodule that turns embeddings into logits. By default, the
            ``nn.Linear`` that feeds no other in the first step.
        ratio: Lift each class to at least this share of the largest.
        weight: Of the synthetic loss, relative to the real one. At 0 only the offset is left.
        rows: Synthetic rows a step. At 0 the head is refitted to real rows alone.
        spread: The factor on the borrowed deviation, by default 1. At 0 the rows are plain blends.
        refit: If False, or if the head is frozen, tied or does not end in a plain ``nn.Linear``,
            it is never written to. Synthetic rows then join each training step instead.
        warmup: Batches before the first synthetic rows or refit. The offset does not wait.
        loss: For the synthetic rows, in place of cross-entropy. It gets ``(rows, C)`` logits and
            class indices, and must treat all classes alike.
        bank_size: Embeddings kept for each class. By default 64, and up to 256 with few classes.
        labels: Their key or position in the batch, or a function of the batch.
        ignore_index: Rows with this label are passed over.
        seed: By default a new one from torch's global generator.

    Reference:
        Verma et al. (2019), Manifold Mixup, ICML.
    """

    _method: Method = "mixup"

    def __init__(
        self,
        head: str | None = None,
        ratio: float = 1.0,
        *,
        spread: float | None = None,
        weight: float = 1.0,
        rows: int | None = None,
        refit: bool = True,
        warmup: int = 0,
        loss: nn.Module | None = None,
        bank_size: int | None = None,
        labels: LabelSource = None,
        ignore_index: int = IGNORE_INDEX,
        seed: int | None = None,
    ) -> None:
        settings = Settings(
            self._method, ratio, weight, rows, refit, spread=spread,
            warmup=warmup, loss=loss, bank_size=bank_size, ignore_index=ignore_index, seed=seed,
        )  # fmt: skip
        super().__init__(head, labels, settings)


class EmbeddingSpread(EmbeddingMixup):
    """Adds to an embedding ``spread`` times any other's deviation from its class's mean.

    Blends stay within the hull of a few rare rows, and these go beyond it. ``spread`` is 2 by
    default.
    """

    _method = "spread"
