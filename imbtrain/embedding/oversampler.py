"""What embedding oversampling computes and remembers, whichever loop it runs in."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from imbtrain.checks import as_logits
from imbtrain.embedding import ranks, refit
from imbtrain.embedding.bank import Bank
from imbtrain.embedding.head import Head, leaves_behind
from imbtrain.embedding.mix import ClassMix
from imbtrain.embedding.plans import Plan, Synthetic
from imbtrain.embedding.scoring import SetLoss
from imbtrain.embedding.settings import Settings
from imbtrain.embedding.targets import Targets, read_targets
from imbtrain.seeding import derive_seed, resolve_seed

# Steps between updates of the bank and the mix, which cost as much for many batches as for one.
PERIOD = 16
_FIRST_REFIT = 4
_FRESH_BATCHES, _FRESH_ROWS = 8, 1024  # the latest stay out of the bank, to judge a refit by
_MAX_VALUES = 2**22  # in one temporary
_POOL_BATCHES = 32  # of synthetic rows that are made for a refit
_COUNTERS = ("seed", "step", "shared_at", "refitted_at", "refits", "is_upstream")


class _Rows(NamedTuple):
    rows: Tensor
    labels: Tensor
    weights: Tensor


class Oversampler(nn.Module):
    """One rank's bank, class mix and place in the run.

    Draws depend only on those and the seed, so a resumed run repeats them. Each training step
    calls :meth:`start_step`, :meth:`observe`, :meth:`synthetic_loss` and :meth:`end_step`.

    Attributes:
        offset: What to add to the real logits, ``(C,)``.
        kept_shift: For a loss that decides by argmax, what it adds to each class's logit. The mix
            then stays as that loss sets it.
        may_write: Whether the owner of the head allows a parameter to be overwritten.
    """

    offset: Tensor

    def __init__(self, settings: Settings, head: Head, classes: int, like: Tensor) -> None:
        super().__init__()
        self.settings, self.head = settings, head
        width = torch.Size(head.row_shape).numel()
        self.bank = Bank(classes, settings.rows_a_class(classes, width), width)
        self.mix = ClassMix(classes)
        # For each class: the synthetic rows made, and those cleaned away.
        self.tally = nn.Buffer(torch.zeros(2, classes, dtype=torch.long))
        self.to(like.device)
        with torch.random.fork_rng([]):  # the model's own draws stay as they are
            self.seed = resolve_seed(settings.seed)
        self.step = self.shared_at = self.refitted_at = self.refits = 0
        self.kept_shift: Tensor | None = None
        self.may_write: Callable[[nn.Parameter], bool] | None = None
        trial = torch.arange(3 * width, device=like.device).float().sin().view(3, -1)
        with torch.autocast(like.device.type, enabled=False):
            layer = head.last_layer(trial)
        self._layer = [] if layer is None else [layer]  # the user's, so not a submodule
        self.start = nn.Buffer(trial[:0] if layer is None else refit.weights_of(layer))
        self.is_upstream = layer is not None and id(layer.weight) in leaves_behind(like)
        self._observed: tuple[_Rows, Tensor | None, Tensor | None] | None = None
        self._synthetic: Synthetic | None = None
        self._pending: list[_Rows] = []
        self._uncounted: list[Tensor] = []
        self._drawn: list[tuple[Tensor, ...]] = []
        self.replan()

    @property
    def device(self) -> torch.device:
        return self.tally.device

    def replan(self) -> None:
        """Work out anew what follows from the saved state."""
        self._plan: Plan | None = None
        if self.kept_shift is not None:
            self.mix.shift.copy_(self.kept_shift)
        ratio = self.settings.ratio if self.kept_shift is None else None
        self.offset, self.log_target = self.mix.balance(ratio)
        self.neutral_logits, self._scale = self.mix.neutral_logits, self.mix.scale
        self.is_refitting = self.settings.refit and self.kept_shift is None and self._is_writable()

    def _is_writable(self) -> bool:
        parameters = [part for layer in self._layer for part in layer.parameters(recurse=False)]
        is_free = all(part.requires_grad for part in parameters)
        is_free &= self.may_write is None or all(map(self.may_write, parameters))
        return bool(parameters) and is_free and not self.is_upstream

    def observe(
        self, rows: Tensor, labels: Tensor, pull: Tensor | None = None, push: Tensor | None = None
    ) -> Targets:
        """Note a step's embeddings, in place of any that an earlier try of the step gave.

        Args:
            rows: ``(N, D)``.
            labels: Class indices, or ``C`` for a row to pass over.
            pull: With ``push``, what :meth:`LossPath.forces` gives; None for plain cross-entropy.
            push: See ``pull``.
        """
        if pull is None or push is None:
            targets = Targets(labels, (labels < self.bank.classes).float())
        else:
            labels, weights = read_targets(pull, labels)
            count = (labels < self.bank.classes).sum()  # so that a row of a mean weighs 1
            targets, pull, push = Targets(labels, weights * count), pull * count, push * count
        kept = _Rows(rows.detach().to(torch.float32, copy=True), *targets)
        vars(self)["_observed"] = kept, pull, push  # nn.Module's __setattr__ is slow
        return targets

    def synthetic_loss(self, rows: Tensor, targets: Targets) -> Tensor | None:
        """Where the head is not refitted, a loss on rows that are made from the batch's own."""
        settings, size = self.settings, self.settings.synthetic_rows
        if self.is_refitting or not (size and self._has_begun()):
            return None
        if self._plan is None:
            target = self.log_target.softmax(0)
            self._plan = settings.planner(size).plan(self.bank, target, PERIOD, self.generator())
        labels = targets.labels.where(targets.weights > 0, self.bank.classes)
        batch = self._synthetic = self._plan.draw(self.step - self.shared_at, rows, labels)
        loss = SetLoss(
            batch.labels, batch.weights, self.log_target, self.mix.one_vs_rest, settings.loss
        )
        total = loss(self.head.logits(batch.rows, rows.dtype)).mean()
        return total * (self._scale * settings.synthetic_weight)

    def _has_begun(self) -> bool:
        return self.settings.synthetic_weight > 0 and self.step >= max(self.settings.warmup, 1)

    def end_step(self) -> None:
        """Keep what the step showed."""
        if self._observed is not None:
            kept, pull, push = self._observed
            self._pending.append(kept)
            if pull is None or push is None:
                self._uncounted.append(kept.labels)
            else:
                self.mix.note(kept.labels, kept.weights == 0, pull, push)
        if self._synthetic is not None:
            self._drawn.append(self._synthetic[1:])
        vars(self).update(step=self.step + 1, _observed=None, _synthetic=None)

    def start_step(self) -> None:
        """When it is due, update the bank and the mix, and refit the head."""
        # Ranks must meet at the same steps, so nothing but the step may decide that.
        step = self.step
        is_doubled = step & (step - 1) == 0
        if step > self.shared_at and (is_doubled or step % PERIOD == 0):
            self._update()
            if is_doubled and step >= _FIRST_REFIT:
                self._refit()
        elif (
            len(self._pending) > 1
            and len(self._pending) * self._pending[-1].rows.numel() > _MAX_VALUES
        ):
            self._absorb(keeping=1)

    def finish(self) -> None:
        """Refit the head for the last time."""
        if self.step > self.refitted_at:
            self._update()
            self._refit()

    def _update(self) -> None:
        if self._uncounted:
            self.mix.note_plain(torch.cat(self._uncounted))
            self._uncounted.clear()
        if self.step > self.shared_at:
            self.mix.share(self.step - self.shared_at, ranks.summed)
        self.shared_at = self.step
        self.replan()
        self._absorb(min(_FRESH_BATCHES, self.step // 4) if self.is_refitting else 0)

    def _absorb(self, keeping: int) -> None:
        self._count_drawn()
        count = max(len(self._pending) - keeping, 0)
        if count:
            self.bank.add(*map(torch.cat, zip(*self._pending[:count], strict=True)), step=self.step)
            del self._pending[:count]

    def generator(self, *keys: int) -> torch.Generator:
        seed = derive_seed(self.seed, ranks.rank(), self.shared_at, *keys)
        return torch.Generator(self.device).manual_seed(seed)

    def _refit(self) -> None:
        self.refitted_at = self.step
        if not (self.is_refitting and self._has_begun()):
            return
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.device.type, enabled=False),
        ):
            (layer,), generator = self._layer, self.generator(0)
            bank, fresh = self._joint_bank(), self._fresh_rows()
            rows, labels, masses = bank.contents()
            if len(labels.unique()) < 2:
                return
            masses = _within_class(labels, masses)
            if layer.bias is None:  # which could not take up the offset
                masses = masses * (self.log_target.exp() / bank.fill)[labels]
                masses = masses / masses.mean()
            real = self._scored(rows, labels[:, None], masses[:, None])
            has_blends = bool(ranks.summed(self.mix.blends))
            if has_blends and layer.bias is not None:
                self._undo_blending(layer, real)
            synthetic, size = (
                self._pool(bank, rows, labels, generator),
                self.settings.synthetic_rows,
            )
            new = refit.refitted(layer, self.start, real, synthetic, size, generator)
            if len(new) > 1:  # the fit knows nothing of a class that only blends have shown
                is_known = (bank.fill > 0) | (self.mix.counts == 0) | (not has_blends)
                new = new.where(is_known[:, None], refit.weights_of(layer))
            is_kept = not refit.is_worse(new, refit.weights_of(layer), fresh)
            outcome = ranks.of_first_rank(torch.cat([new.flatten(), new.new_full((1,), is_kept)]))
        if outcome[-1]:
            refit.write_weights(layer, outcome[:-1].view_as(new))
            self.refits += 1

    def _undo_blending(self, layer: nn.Linear, real: refit.Scored) -> None:
        """Mixup's blends, or a teacher, move the classes' borders in a way that no count shows.

        So the head is balanced on pure rows. The offset takes the change back, or training would.
        """
        weights = refit.weights_of(layer)
        logits = as_logits(torch.addmm(weights[:, -1], real.features, weights[:, :-1].T))
        bias = refit.balancing_bias(logits, real.loss.labels[:, 0], self.log_target)
        bias = ranks.of_first_rank(bias)
        weights[:, -1] += bias if len(weights) > 1 else bias.diff()
        refit.write_weights(layer, weights)
        self.mix.blend_bias.add_(bias)
        self.mix.blends.zero_()
        self.replan()

    def _joint_bank(self) -> Bank:
        """All ranks' rows, since each may have seen few of a rare class's."""
        own = self.bank
        if not ranks.in_process_group():
            return own
        ages = own.ages(self.step)[own.occupied]
        *parts, ages = ranks.joined(*own.contents(), ages)
        joint, order = (
            Bank(own.classes, own.size, own.width).to(self.device),
            ages.argsort(descending=True, stable=True),
        )
        joint.add(*(part[order] for part in parts), step=self.step)
        return joint

    def _fresh_rows(self) -> refit.Scored:
        none = _Rows(self.bank.rows[:0], self.bank.steps[:0], self.bank.weights[:0])
        rows, labels, weights = map(torch.cat, zip(none, *self._pending, strict=True))
        kept = ((weights > 0) & rows.sum(1).isfinite()).nonzero()[-_FRESH_ROWS:, 0]
        rows, labels, weights = ranks.joined(rows[kept], labels[kept], weights[kept])
        return self._scored(rows, labels[:, None], _within_class(labels, weights)[:, None])

    def _pool(
        self, bank: Bank, rows: Tensor, labels: Tensor, generator: torch.Generator
    ) -> refit.Scored | None:
        """Synthetic rows for every class in the bank, at the target mix."""
        settings = self.settings
        total = min(_POOL_BATCHES * settings.synthetic_rows, 8 * len(rows))
        if not total:
            return None
        size = min(total, max(_MAX_VALUES // (bank.size * bank.width), 64), 512)
        draws = -(-total // size)
        plan = settings.planner(size).plan(bank, self.log_target.softmax(0), draws, generator)
        made = (plan.draw(index, rows, labels) for index in range(draws))
        pool = Synthetic(*map(torch.cat, zip(*made, strict=True)))
        self._drawn.append(pool[1:])
        return self._scored(
            pool.rows, pool.labels, pool.weights * settings.synthetic_weight, settings.loss
        )

    def _scored(
        self, rows: Tensor, labels: Tensor, weights: Tensor, row_loss: nn.Module | None = None
    ) -> refit.Scored:
        features = self.head.features(self._layer[0], rows) if len(rows) else self.start[:0, :-1]
        loss = SetLoss(labels, weights, self.log_target, self.mix.one_vs_rest, row_loss)
        return refit.Scored(features, loss)

    def _count_drawn(self) -> None:
        if self._drawn:
            labels, weights, cleaned = map(torch.cat, zip(*self._drawn, strict=True))
            marks = torch.stack([weights.any(1), cleaned]).float()  # MPS cannot add int64 by index
            counts = marks.new_zeros(self.tally.shape).index_add_(1, labels[:, 0], marks)
            self.tally.add_(counts.long())
            self._drawn.clear()

    def stats(self) -> dict[str, Tensor]:
        self._count_drawn()
        bank = self.bank
        ages = (bank.ages(self.step) * bank.occupied).sum(1) / bank.fill.clamp(min=1)
        return {
            "synthetic_rows": self.tally[0].clone(),
            "cleaned_rows": self.tally[1].clone(),
            "bank_fill": bank.fill / bank.size,
            "bank_age": ages,
            "offset": self.offset.clone(),
            "refits": self.tally.new_full((), self.refits),
        }

    def saved(self) -> dict[str, Tensor]:
        """All that a resumed run needs, as copies on the CPU."""
        self._count_drawn()
        state = {"counters": torch.tensor([int(getattr(self, name)) for name in _COUNTERS])}
        state |= self.state_dict() | {"row_shape": torch.tensor(self.head.row_shape)}
        for index, batch in enumerate(self._pending):
            state |= {f"pending.{index}.{name}": part for name, part in batch._asdict().items()}
        state |= {f"uncounted.{index}": labels for index, labels in enumerate(self._uncounted)}
        return {name: part.to("cpu", copy=True) for name, part in state.items()}

    def resume(self, state: Mapping[str, Tensor]) -> None:
        if state["bank.rows"].shape != self.bank.rows.shape:
            raise ValueError(
                f"The checkpoint's bank does not have bank_size={self.bank.size} rows for each of "
                f"{self.bank.classes} classes. Resume with the settings that it was saved with."
            )
        self.load_state_dict({name: state[name] for name in self.state_dict()})
        vars(self).update(zip(_COUNTERS, state["counters"].tolist(), strict=True))

        def listed(prefix: str, suffix: str = "") -> list[Tensor]:
            count = sum(name.startswith(prefix) and name.endswith(suffix) for name in state)
            return [state[f"{prefix}.{i}{suffix}"].to(self.device) for i in range(count)]

        self._pending = list(map(_Rows, *(listed("pending", f".{name}") for name in _Rows._fields)))
        self._uncounted = listed("uncounted")
        self.replan()


def _within_class(labels: Tensor, weights: Tensor) -> Tensor:
    """``weights``, scaled to average 1 in each class. The offset sees to the mix."""
    counts = labels.bincount()
    return (
        weights * (counts / weights.new_zeros(len(counts)).index_add_(0, labels, weights))[labels]
    )
