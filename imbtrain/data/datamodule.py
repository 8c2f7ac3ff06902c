"""A LightningDataModule for a table in a file."""

from collections.abc import Callable
from os import PathLike, fspath
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import Sampler

from imbtrain.data.options import CostOptions, DataOptions
from imbtrain.data.rows import Rows, scoring_batch_size
from imbtrain.data.source import Source
from imbtrain.samplers import DataLoader


class TableDataModule(LightningDataModule):
    """Reads, splits and encodes a table, and serves batches of ``(x, y)``.

    Args:
        path: The file.
        target: The column of class labels.
        sampler: From the training labels to a sampler, such as ``UnderSampler`` itself.
        costs: Costs by name, which end up in ``train.costs``, ``val.costs`` and ``test.costs``.
        seed: Picks the split. It is fixed by default, so that all ranks agree.
        options: Those of :class:`DataOptions`.

    Attributes:
        train, val, test: The encoded :class:`Rows`.
        classes: The class names in index order.
        in_features: The width of ``x``.
        weight_position: Where a batch holds row weights, if the options give any.
            ``Classifier`` and ``Calibrate`` look here.
        notes: Which rows and columns were left out, and why.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        target: str,
        *,
        sampler: Callable[[Tensor], Sampler[Any]] | None = None,
        costs: CostOptions | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(costs, CostOptions | None):
            raise TypeError(
                f"costs is a {type(costs).__name__}. Pass CostOptions here, or give a CostMatrix "
                "to Calibrate."
            )
        self.options = DataOptions(path=fspath(path), target=target, **options)
        splits = Source(self.options, costs or CostOptions(), seed).splits()
        assert splits.val
        self.schema, self.sampler = splits.schema, sampler
        self.train, self.val, self.test = splits.train, splits.val, splits.test
        self.weight_position = None if self.train.weights is None else 2
        self.classes, self.notes = self.schema.classes.names, self.schema.notes
        self.num_classes, self.in_features = len(self.classes), self.schema.encoder.width

    def encode(self, path: str | PathLike[str]) -> Any:
        """The ``x`` of a further file, which needs no labels."""
        return self.schema.encoder.encode(self.schema.read_table(fspath(path), self.options))

    def train_dataloader(self) -> DataLoader:
        sampler = self.sampler and self.sampler(self.train.y)
        return training_loader(self.train.dataset(training=True), sampler, self.options)

    def val_dataloader(self) -> DataLoader:
        return scoring_loader(self.val)

    def test_dataloader(self) -> DataLoader:
        if self.test is None:
            raise ValueError("test_size=0 leaves no test rows. Raise it, or pass test_path.")
        return scoring_loader(self.test)


def training_loader(dataset: Any, sampler: Any, options: DataOptions) -> DataLoader:
    # Batch norm cannot train on a last batch of one row.
    lone = len(dataset if sampler is None else sampler) % options.batch_size == 1
    settings: dict[str, Any] = {"num_workers": options.num_workers, "drop_last": lone}
    return DataLoader(dataset, options.batch_size, sampler is None, sampler, **settings)


def scoring_loader(rows: Rows, *, costs: bool = False) -> DataLoader:
    return DataLoader(rows.dataset(costs=costs), scoring_batch_size(rows.x.shape[1]))
