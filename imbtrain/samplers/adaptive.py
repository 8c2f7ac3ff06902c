"""The base of the samplers that learn from features or from a model's scores."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import TensorLike
from imbtrain.functional.tensors.tables import as_table, take
from imbtrain.samplers.by_class import ClassSampler


class AdaptiveSampler(ClassSampler):
    """A sampler whose choice of rows within a class can follow the model. Its length never does.

    Attributes:
        learns_from: What it needs to know of a row.
        needed_rows: The rows that it needs to know that of.
    """

    learns_from: ClassVar[Literal["embeddings", "scores"]] = "embeddings"
    needed_rows: np.ndarray
    _learnt: dict[Any, Any]

    def update(self, features: TensorLike, /) -> None:
        """Draw by new features from the next epoch on.

        Args:
            features: For all of the dataset's rows, in its order, ``(N, ...)``.

        Example:
            >>> from imbtrain import SMOTESampler
            >>> sampler = SMOTESampler(torch.randn(100, 4), [0] * 90 + [1] * 10)
            >>> sampler.update(torch.randn(100, 16))  # such as the model's present embeddings
        """
        self.learn(self._needed(as_table(features, "features").detach(), "features"))

    def learn(self, values: Tensor) -> None:
        """Like :meth:`update`, given values for ``needed_rows`` alone."""
        raise NotImplementedError

    def learners(self) -> list["AdaptiveSampler"]:
        """This sampler, and any inside it that learn too."""
        return [self]

    def _adopt(self, learnt: dict[Any, Any]) -> None:
        """Start to draw by ``learnt``, which holds only what a checkpoint can."""
        self._learnt = learnt

    def _needed(self, values: Tensor, name: str) -> Tensor:
        if len(values) != self.num_rows:
            raise ValueError(
                f"{name} has {len(values)} rows and labels has {self.num_rows}. "
                "Pass one for each row of the dataset, in its order."
            )
        return take(values, torch.from_numpy(self.needed_rows).to(values.device, torch.int64))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"learnt": [part._learnt for part in self.learners()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for part, learnt in zip(self.learners(), state["learnt"], strict=True):
            part._adopt(learnt)

    def logit_offset(self) -> Tensor:
        raise self._needs_calibration("draws rows by their features")
