"""The named methods of embedding oversampling, as callbacks."""

from torch import nn

from imbtrain.batches import LabelSource
from imbtrain.callbacks.oversampling import EmbeddingOversampling
from imbtrain.checks import IGNORE_INDEX
from imbtrain.docstrings import fill_args
from imbtrain.embedding import EmbeddingLoss
from imbtrain.embedding.neighbourhood import Metric
from imbtrain.embedding.settings import Method, Settings
from imbtrain.embedding.smote import Cleaning


@fill_args(EmbeddingOversampling, EmbeddingLoss)
class EmbeddingSMOTE(EmbeddingOversampling):
    """SMOTE on the inputs of a model's head, beside the module's own loss.

    A synthetic row lies between an embedding and one of its ``k`` nearest recent ones of its class.
    The logits are offset by the class counts, and the head's last layer is refitted now and then
    to a bank of recent embeddings and to such rows.

    Args:
        weight: Of the synthetic loss, relative to the real one. At 0 only the offset is left.
        rows: Synthetic rows a step. At 0 the head is refitted to real rows alone.

    Reference:
        Chawla et al. (2002), SMOTE: Synthetic Minority Over-sampling Technique, JAIR.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = EmbeddingSMOTE(head="classifier", ratio=0.5)
        >>> trainer = Trainer(callbacks=[callback], logger=False)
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


@fill_args(EmbeddingSMOTE)
class EmbeddingBorderlineSMOTE(EmbeddingSMOTE):
    """SMOTE on the inputs of a model's head, from the embeddings on a border between classes.

    Those have half or more, but not all, of their ten nearest neighbours in other classes.

    Reference:
        Han, Wang and Mao (2005), Borderline-SMOTE, ICIC.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = EmbeddingBorderlineSMOTE(clean="enn")
        >>> trainer = Trainer(callbacks=[callback], logger=False)
    """

    _method = "borderline"


@fill_args(EmbeddingSMOTE)
class EmbeddingADASYN(EmbeddingSMOTE):
    """SMOTE on the inputs of a model's head, more from embeddings with other classes around them.

    Reference:
        He et al. (2008), ADASYN: Adaptive Synthetic Sampling Approach, IJCNN.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = EmbeddingADASYN(guard=True)
        >>> trainer = Trainer(callbacks=[callback], logger=False)
    """

    _method = "adasyn"


@fill_args(EmbeddingSMOTE)
class EmbeddingMixup(EmbeddingOversampling):
    """Blends embeddings of any two classes and their labels, and lends them other rows' spread.

    Anchors lean towards the rare classes; partners are any rows. To each blend is added a third
    row's deviation from the mean of its class.

    Args:
        spread: The factor on the borrowed deviation, by default 1. At 0 the rows are plain blends.

    Reference:
        Verma et al. (2019), Manifold Mixup, ICML.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = EmbeddingMixup(spread=0.5)
        >>> trainer = Trainer(callbacks=[callback], logger=False)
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


@fill_args(EmbeddingMixup)
class EmbeddingSpread(EmbeddingMixup):
    """Adds to an embedding ``spread`` times any other's deviation from its class's mean.

    Blends stay within the hull of a few rare rows, and these go beyond it.

    Args:
        spread: The factor on the borrowed deviation, by default 2.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> callback = EmbeddingSpread(spread=1.5)
        >>> trainer = Trainer(callbacks=[callback], logger=False)
    """

    _method = "spread"
