"""RUSBoost and AdaOUBoost: members that vote by how well they do."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from imbtrain.checks import check_count
from imbtrain.ensembles.base import Ensemble
from imbtrain.ensembles.cross_fit import CrossFit
from imbtrain.ensembles.schedule import Schedule
from imbtrain.ensembles.stacked import Network, build_members
from imbtrain.quotas import checked_ratio
from imbtrain.seeding import derive_seed
from imbtrain.training.rows import Index, Rows

# A member no better than chance keeps next to no say, and a flawless one a finite say.
_LEAST_ERROR, _MOST_ERROR = 1e-4, 0.4999
_JUDGED_ROWS = 4_000  # of each class


class Voting(Ensemble):
    """Each fold's logits are its members', weighted by their ``votes``, ``(K, F)``."""

    votes: Tensor

    def __init__(self, num_classes: int, voters: int, folds: int, seed: int | None) -> None:
        super().__init__(num_classes, folds, seed)
        self.register_buffer("votes", torch.ones(voters, folds))

    def _fuse_held(self, logits: Tensor, fit: CrossFit) -> Tensor:
        """From the members' logits for the held-out rows, ``(K, n, C)``, to their folds'."""
        sizes = torch.tensor([len(held) for held in fit.held])
        shares = (self.votes / self.votes.sum(0)).cpu().repeat_interleave(sizes, 1)
        return (shares[..., None] * logits).sum(0)

    def _fold_logits(self, x: Tensor) -> Tensor:
        logits = torch.cat([stage(x) for stage in self.stages])
        return torch.einsum("kf,kfnc->fnc", self.votes / self.votes.sum(0), logits)


class RUSBoost(Voting):
    """AdaBoost.M2 with a new undersample at each round, which stresses the rows got wrong so far.

    Each fold has its own sequence of members, and the folds of a round train together.

    Args:
        network: Builds one member, from rows to logits, at each call.
        num_classes: The number of classes.
        rounds: Members in each fold's sequence.
        folds: How many sequences, each with its own held-out rows.
        ratio: Rare rows over common rows in each undersample.
        steps: Training steps a round. None stops once the held-out rows gain no more.
        batch_size: Rows a step for each member.
        lr: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        seed: By default a new one from torch's global generator.

    Reference:
        Seiffert, Khoshgoftaar, Van Hulse and Napolitano (2010), RUSBoost: A Hybrid Approach to
        Alleviating Class Imbalance.

    Example:
        >>> model = RUSBoost(lambda: torch.nn.Linear(4, 2), 2, rounds=2, folds=2, steps=20)
        >>> model.fit(torch.randn(60, 4), [1, 0, 0] * 20).predict_proba(torch.randn(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        network: Network,
        num_classes: int,
        *,
        rounds: int = 5,
        folds: int = 4,
        ratio: float = 0.25,
        steps: int | None = 200,
        batch_size: int = 128,
        lr: float = 3e-3,
        weight_decay: float = 1e-2,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_classes, check_count(rounds, "rounds"), folds, seed)
        self.ratio = float(checked_ratio(ratio))
        self.schedule = Schedule(steps, batch_size, lr, weight_decay)
        for turn in range(rounds):
            self._add(build_members(network, folds, num_classes, derive_seed(self.seed, turn)))

    def _fit(self, fit: CrossFit) -> Tensor:
        rows, pools = fit.rows, fit.pools
        # A weight for each row and each class that it could be mistaken for.
        mistakes = [rows.masses[pool, None].repeat(1, self.num_classes) for pool in pools]
        for pool, weights in zip(pools, mistakes, strict=True):
            weights.scatter_(1, rows.y[pool, None], 0)
        held = []
        for turn, stage in enumerate(self.stages):
            draws = [
                fit.draws(pool, "under", self.ratio, weights.sum(1))
                for pool, weights in zip(pools, mistakes, strict=True)
            ]
            held.append(stage.fit(fit, draws, self.schedule))
            for fold, logits in enumerate(stage.score(rows.x, pools)):
                probs = (logits[0] - fit.log_prior).softmax(1)
                self.votes[turn, fold] = boost(mistakes[fold], probs, rows.y[pools[fold]])
        return self._fuse_held(torch.cat(held), fit)


def boost(mistakes: Tensor, probs: Tensor, labels: Tensor) -> Tensor:
    """One round of AdaBoost.M2: reweigh ``mistakes`` in place, and return the member's vote."""
    losses = (1 - probs.gather(1, labels[:, None]) + probs) / 2
    vote = _vote((mistakes * losses).sum() / mistakes.sum())
    mistakes *= (vote * (losses - 1)).exp()
    mistakes /= mistakes.sum()
    return vote


class AdaOUBoost(Voting):
    """Members that each see one part of the common class, and the rare classes oversampled.

    The commonest class is split into disjoint subsets. Against each, Borderline-SMOTE grows the
    other classes by several amounts, and one member trains on each. A member's vote is the log
    odds of its balanced accuracy on all of its fold's training rows, so the amounts that suit a
    subset count most. All members train together.

    Args:
        network: Builds one member, from rows to logits, at each call.
        num_classes: The number of classes.
        subsets: How many parts to split the commonest class into.
        ratios: The amounts: rare rows over common rows after oversampling.
        folds: How many times to repeat all this, each with its own held-out rows.
        steps: Training steps. None stops once the held-out rows gain no more.
        batch_size: Rows a step for each member.
        lr: AdamW's learning rate.
        weight_decay: AdamW's weight decay.
        seed: By default a new one from torch's global generator.

    Reference:
        Peng and Yao (2010), AdaOUBoost: Adaptive Over-sampling and Under-sampling to Boost the
        Concept Learning in Large Scale Imbalanced Data Sets.

    Example:
        >>> model = AdaOUBoost(lambda: torch.nn.Linear(4, 2), 2, subsets=2, folds=2, steps=20)
        >>> model.fit(torch.randn(60, 4), [1, 0, 0] * 20).predict_proba(torch.randn(3, 4)).shape
        torch.Size([3, 2])
    """

    def __init__(
        self,
        network: Network,
        num_classes: int,
        *,
        subsets: int = 3,
        ratios: Sequence[float] = (0.25, 0.5),
        folds: int = 4,
        steps: int | None = None,
        batch_size: int = 128,
        lr: float = 3e-3,
        weight_decay: float = 1e-2,
        seed: int | None = None,
    ) -> None:
        if np.ndim(ratios) != 1:
            raise TypeError(f"ratios={ratios!r} is not a list. Pass one, such as [0.25, 0.5].")
        voters = check_count(subsets, "subsets") * check_count(len(ratios), "len(ratios)")
        super().__init__(num_classes, voters, folds, seed)
        self.subsets, self.ratios = subsets, [float(checked_ratio(ratio)) for ratio in ratios]
        self.schedule = Schedule(steps, batch_size, lr, weight_decay)
        self._add(build_members(network, voters * folds, num_classes, self.seed))

    def _fit(self, fit: CrossFit) -> Tensor:
        rows, stage = fit.rows, self.stages[0]
        splits = [split_common(rows, pool, self.subsets, self.seed) for pool in fit.pools]
        draws = [
            fit.draws(parts[subset], "borderline", ratio)
            for subset in range(self.subsets)
            for ratio in self.ratios
            for parts in splits
        ]
        held = stage.fit(fit, draws, self.schedule)
        judged = [pool[rows.thinned(pool, _JUDGED_ROWS, self.seed)[0]] for pool in fit.pools]
        for fold, logits in enumerate(stage.score(rows.x, judged)):
            part = judged[fold]
            wrong = (logits - fit.log_prior).argmax(2) != rows.y[part]
            balanced = rows.masses[part] / rows.totals(part)[rows.y[part]]
            error, classes = wrong.double() @ balanced / balanced.sum(), balanced.sum()
            # Rescaled so that guessing errs half the time, however many classes there are.
            self.votes[:, fold] = _vote(error / (error + (1 - error) * (classes - 1)))
        return self._fuse_held(held, fit)


def split_common(rows: Rows, pool: Index, count: int, seed: int) -> list[Index]:
    """``count`` parts of ``pool``: each has a share of the commonest class, and all other rows."""
    is_common = (rows.y[pool] == rows.counts(pool).argmax()).numpy()
    common = np.random.default_rng(seed).permutation(pool[is_common])
    return [np.r_[pool[~is_common], common[i % len(common) :: count]] for i in range(count)]


def _vote(error: Tensor) -> Tensor:
    return -error.clamp(_LEAST_ERROR, _MOST_ERROR).logit()
