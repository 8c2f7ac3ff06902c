"""Train the encoders of a table's text and images together with its network."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from imbtrain.data.content import ngrams
from imbtrain.data.content.adapters import Adapters
from imbtrain.data.content.contents import Contents
from imbtrain.data.encoding import Encoder
from imbtrain.data.splits import Splits
from imbtrain.devices import best_device, has_fast_bfloat16, moved_like
from imbtrain.models import Classifier
from imbtrain.training.rows import Rows

BATCH_SIZE = 32
_RATE, _EPOCHS, _WARM_UP = 1e-3, 3, 0.06
_LEAST_STEPS, _MOST_STEPS = 100, 2000
_ROWS_AT_ONCE = 256  # validation batches are far larger


class FineTuning(nn.Module):
    """From the numbers of training or validation rows, ``(N, 1)``, to logits.

    Samplers, losses and callbacks then see plain tensors, whatever the rows hold.
    """

    def __init__(self, encoder: Encoder, splits: Splits, head: nn.Module) -> None:
        super().__init__()
        self.frozen, embedders = encoder.contents, encoder.contents.embedders
        if not embedders or any(own.name == ngrams.NAME for own in embedders.values()):
            raise ValueError(
                "finetune needs a pretrained encoder, on a column in data.text or data.image. "
                "Leave it out, or name those."
            )
        parts: Any = (splits.tables.train, splits.tables.val), (splits.train, splits.val)
        self.values: dict[str, list[str]] = {
            name: [
                value for rows in parts[0] for value in self.frozen.items(rows.table, name).values
            ]
            for name in self.frozen.kinds
        }
        self.columns = torch.cat([rows.x[:, : encoder.table_width] for rows in parts[1]])
        encoders = {kind: own.network() for kind, own in embedders.items()}
        adapters = {kind: Adapters(own.network) for kind, own in encoders.items()}
        self.encoders: Any = nn.ModuleDict({str(kind): own for kind, own in encoders.items()})
        self.adapters: Any = nn.ModuleDict({str(kind): own for kind, own in adapters.items()})
        self.head = head

    @staticmethod
    def numbered(train: Rows, val: Rows) -> tuple[Rows, Rows]:
        """The rows with what this takes as their ``x``."""
        numbers = torch.arange(len(train) + len(val))[:, None].split([len(train), len(val)])
        return replace(train, x=numbers[0]), replace(val, x=numbers[1])

    def forward(self, numbers: Tensor) -> Tensor:
        like, rows = next(self.head.parameters()), numbers.cpu().flatten().long()
        embeddings = [
            torch.cat(
                [self._embedded(name, part.tolist(), like) for part in rows.split(_ROWS_AT_ONCE)]
            )
            for name in self.values
        ]
        x = torch.cat([moved_like(self.columns[rows], like), *embeddings], 1)
        if self.training and torch.distributed.is_initialized():
            # DDP wants a gradient for every weight, and empty cells or an unused layer give none.
            x = x + 0 * sum(weight.sum() for weight in self.adapters.parameters())
        return self.head(x)

    def contents(self) -> Contents:
        """The columns with their encoders as they now are."""
        embedders = {
            kind: replace(own, factors=self.adapters[kind].factors())
            for kind, own in self.frozen.embedders.items()
        }
        return replace(self.frozen, embedders=embedders)

    def _embedded(self, name: str, rows: list[int], like: Tensor) -> Tensor:
        encoder, values = (
            self.encoders[self.frozen.kinds[name]],
            [self.values[name][r] for r in rows],
        )
        zeros = like.new_zeros(len(rows), self.frozen.widths[name])
        if not (filled := [place for place, value in enumerate(values) if value]):
            return zeros
        vectors = encoder(encoder.batches([values[place] for place in filled]))
        return zeros.index_copy(0, torch.tensor(filled, device=like.device), vectors.to(like))


class Scheduled(Classifier):
    """Its learning rate rises at first, and then falls to nothing."""

    def __init__(self, network: nn.Module, loss: Any, **options: Any) -> None:
        super().__init__(network, loss, _RATE, **options)

    def configure_optimizers(self) -> Any:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = (self.optimizer or torch.optim.AdamW)(weights, **self._rate())
        steps = self.trainer.estimated_stepping_batches

        def share(step: int) -> float:
            return min((step + 1) / (_WARM_UP * steps + 1), max(1 - step / steps, 0))

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _rate(self) -> dict[str, float]:
        return {} if "lr" in getattr(self.optimizer, "keywords", ()) else {"lr": self.lr}


def trainer_options(given: Mapping[str, Any], batches: int) -> dict[str, Any]:
    """``given``, with a length of training, two validations and the precision that is fastest."""
    options = dict(given)
    if options.keys().isdisjoint(("max_steps", "max_epochs")):
        options["max_steps"] = min(max(_EPOCHS * batches, _LEAST_STEPS), _MOST_STEPS)
    if "max_epochs" not in options and "check_val_every_n_epoch" not in options:
        steps = options["max_steps"]
        interval = steps if steps % 2 else steps // 2  # so that the last step is validated
        options.setdefault(
            "val_check_interval", interval * options.get("accumulate_grad_batches", 1)
        )
    accelerator = options.get("accelerator")
    if has_fast_bfloat16(torch.device(accelerator) if accelerator == "cpu" else best_device()):
        options.setdefault("precision", "bf16-mixed")
    return options
