"""A LightningDataModule for a table."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, Literal

from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import Sampler

from imbtrain.batches import WeightedBatch
from imbtrain.data.content.choice import EncoderOptions
from imbtrain.data.options import CostOptions, DataOptions, Name
from imbtrain.data.reading.folders import with_folder_roles
from imbtrain.data.reading.frames import TableLike
from imbtrain.data.source import Source
from imbtrain.data.streaming import StreamSource, should_stream
from imbtrain.docstrings import fill_args
from imbtrain.samplers import DataLoader
from imbtrain.training.loaders import scoring_loader, training_loader
from imbtrain.training.rows import Features


@fill_args(DataOptions)
class TableDataModule(LightningDataModule):
    """Reads, splits and encodes a table, and serves batches of ``(x, y)``.

    A batch is a named tuple. It has a third field, ``weights``, if the options or the sampler give
    the rows any, which ``Classifier`` and ``Calibrate`` then use.

    Args:
        path: A pandas or Polars DataFrame, or the path of a file or of a folder of images.
        encoder: The frozen one that embeds text or images, as in a config.
        sampler: From the training labels ``(N,)`` to a sampler, such as ``UnderSampler`` itself.
            It may read ``train.x``. Blends and importance weights reach the batches.
        costs: Costs by name, which end up in ``train.costs``, ``val.costs`` and ``test.costs``.
        seed: Picks the split. It is fixed by default, so that all ranks agree.
        stream: Train from a Parquet file without loading it, on 100 common rows for each rare one.

    Attributes:
        train, val, test: The encoded rows, each with ``x``, ``y``, ``weights`` and ``costs``.
        classes: The class names in index order.
        in_features: The width of ``x``.
        weight_position: Where a batch holds row weights, if the options give any.
        notes: Which rows and columns were left out, and why.

    Example:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"shop": ["web", "fuel"] * 20, "fraud": [1, 0, 0, 0] * 10})
        >>> data = TableDataModule(frame, "fraud", batch_size=8)
        >>> next(iter(data.train_dataloader())).x.shape, data.encode(frame).shape
        (torch.Size([8, 2]), torch.Size([40, 2]))
    """

    def __init__(
        self,
        path: TableLike,
        target: Name | None = None,
        *,
        sampler: Callable[[Tensor], Sampler[Any]] | None = None,
        costs: CostOptions | None = None,
        seed: int = 0,
        positive: Name | None = None,
        keep: Sequence[Name] | Name = (),
        drop: Sequence[Name] | Name = (),
        categorical: Sequence[Name] | Name = (),
        weight: Name | None = None,
        true_rate: float | Mapping[Name, float] | None = None,
        group: Name | None = None,
        time: Name | None = None,
        test_size: float = DataOptions.test_size,
        val_size: float = DataOptions.val_size,
        test_path: str | None = None,
        val_path: str | None = None,
        batch_size: int = DataOptions.batch_size,
        num_workers: int = 0,
        stream: bool | None = None,
        encoding: str = DataOptions.encoding,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        sheet: Name | None = None,
        missing: Sequence[Name | float] | Name = (),
        timezone: str | None = None,
        exact_labels: bool | None = None,
        independent: bool = False,
        text: Sequence[Name] | Name = (),
        image: Sequence[Name] | Name = (),
        skip_broken: bool = False,
        encoder: str | Mapping[str, Any] | None = None,
    ) -> None:
        given = {k: v for k, v in locals().items() if k in DataOptions.__dataclass_fields__}
        super().__init__()
        if not isinstance(costs, CostOptions | None):
            raise TypeError(
                f"costs is a {type(costs).__name__}. Pass CostOptions here, or give a CostMatrix "
                "to Calibrate."
            )
        given["path"] = fspath(path) if isinstance(path, str | PathLike) else None
        self.options = options = with_folder_roles(DataOptions(**given))
        if options.target is None:
            raise ValueError("target is not set. Name the column of labels.")
        encoders = EncoderOptions.of(encoder, None)
        self.sampler, self._stream, costs = sampler, None, costs or CostOptions()
        if stream and should_stream(options):
            if sampler is not None:
                raise ValueError("A streamed file balances itself. Leave out sampler or stream.")
            self._stream = StreamSource(options, costs, seed, encoders)
        splits = (self._stream or Source.read(path, options, costs, seed, encoders)).splits()
        assert splits.val
        self.schema, self.train, self.val = splits.schema, splits.train, splits.val
        self.test, self.classes = splits.test, self.schema.classes.names
        self.num_classes, self.in_features = len(self.classes), self.schema.encoder.width
        is_weighted = self.val.weights is not None
        self.weight_position = WeightedBatch._fields.index("weights") if is_weighted else None
        self.notes = self.schema.notes

    def encode(self, path: TableLike) -> Features:
        """The ``x`` of further rows, ``(N, in_features)``.

        Args:
            path: A DataFrame, or the path of a file. It needs no labels.
        """
        return self.schema.encoder.encode(self.schema.read_table(path, self.options))

    def train_dataloader(self) -> DataLoader:
        sampler: Any = self.sampler and self.sampler(self.train.y)
        if self._stream:
            sampler, _ = self._stream.balanced()
        options = self.options
        return training_loader(self.train, sampler, options.batch_size, options.num_workers)

    def val_dataloader(self) -> DataLoader:
        return scoring_loader(self.val)

    def test_dataloader(self) -> DataLoader:
        if self.test is None:
            raise ValueError("test_size=0 leaves no test rows. Raise it, or pass test_path.")
        return scoring_loader(self.test)
