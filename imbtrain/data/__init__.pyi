from .datamodule import TableDataModule as TableDataModule
from .options import CostOptions as CostOptions
from .options import DataOptions as DataOptions
