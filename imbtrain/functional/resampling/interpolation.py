"""Build the new rows that the oversamplers ask for."""

from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from imbtrain.checks import TensorLike, check_choice
from imbtrain.functional import rules
from imbtrain.functional.anchors import Anchors, Weigh, find_anchors, nearest_of_other_classes
from imbtrain.functional.resampling.columns import ColumnList, Columns
from imbtrain.functional.resampling.resampled import Resampled
from imbtrain.functional.tensors import sparse
from imbtrain.functional.tensors.memory import BLOCK, allocate, blocks
from imbtrain.functional.tensors.tables import (
    as_labelled,
    as_matrix,
    exact_float,
    rarest_class,
    rows_where,
)
from imbtrain.quotas import oversampled_counts
from imbtrain.seeding import resolve_generator

Gap: TypeAlias = Literal["row", "feature"]


class SyntheticRows:
    """One call's checked input, and how many rows each class is to gain."""

    def __init__(
        self,
        x: TensorLike,
        y: TensorLike,
        ratio: float | None,
        counts: Mapping[int, int] | None,
        percent: float | None,
        categorical: ColumnList,
        count_columns: ColumnList,
        generator: torch.Generator | None,
    ) -> None:
        table, self.y = as_labelled(x, y)
        self.row_shape = table.shape[1:]
        self.x = as_matrix(table)
        sizes = self.y.bincount()
        gains = (oversampled_counts(sizes, ratio, counts, percent) - sizes).tolist()
        self.gains = {label: gain for label, gain in enumerate(gains) if gain}
        self.columns = Columns(self.x, categorical, count_columns)
        self.generator = resolve_generator(generator, self.x.device)

    def copy(self, noise: float) -> Resampled:
        """Add copies, with ``noise`` times their class's standard deviations."""
        x, y, generator = self.x, self.y, self.generator
        if noise and x.is_sparse:
            raise TypeError(f"noise={noise!r} would fill in the sparse x. Make it dense first.")
        members = {label: rows_where(y == label) for label in self.gains}
        sources = [
            rows[rules.draw_anchors(torch.ones_like(rows), self.gains[label], generator)]
            for label, rows in members.items()
        ]
        source = torch.cat([y[:0], *sources])
        gap = torch.zeros_like(source, dtype=torch.float32)
        if not noise:
            return self._result(source, source, gap, lambda new: x.index_select(0, source[new]))

        spreads = x.new_zeros(max(members, default=0) + 1, x.shape[1], dtype=exact_float(x))
        for label, rows in members.items():
            spreads[label] = x.detach()[rows].to(spreads.dtype).std(0, correction=0)
        spreads *= noise * ~self.columns.categorical

        def noisy(new: slice) -> Tensor:
            scale = spreads[y[source[new]]]
            draws = torch.randn(scale.shape, generator=generator, device=generator.device)
            return self.columns.settle(x[source[new]] + scale * draws.to(x.device), x.dtype)

        return self._result(source, source, gap, noisy)

    def blend(
        self,
        k: int,
        guard: bool,
        gap_for: Gap,
        weigh: Weigh | None = None,
        across_classes: bool = False,
    ) -> Resampled:
        """Add blends of anchors and partners, which may include the nearest of another class."""
        x, y, columns = self.x, self.y, self.columns
        check_choice(gap_for, "gap", ("row", "feature"))
        if gap_for == "feature" and x.is_sparse:
            raise TypeError("gap='feature' needs dense rows, but x is sparse. Pass gap='row'.")
        points = columns.points(x, y, list(self.gains))
        found = find_anchors(points, y, self.gains, k, guard, weigh)

        draws = [(y[:0], y[:0], torch.zeros_like(y[:0], dtype=torch.float32))]
        for label, anchors in found.items():
            if across_classes:
                others = nearest_of_other_classes(points, y, anchors.rows, 1)[1]
                anchors = anchors._replace(partners=torch.cat([anchors.partners, others], 1))
            draws.append(anchors.draw(self.gains[label], self.generator))
        source, partner, gap = (torch.cat(parts) for parts in zip(*draws, strict=True))
        if gap_for == "feature":
            gap = rules.uniform((len(gap), x.shape[1]), self.generator, x.device)
        if across_classes:
            gap[y[partner] != y[source]] /= 2
        categories = self._categories(found) if columns.has_categories else None
        wide = exact_float(x)

        def blended(new: slice) -> Tensor:
            start, end = (x.index_select(0, rows[new]).to(wide) for rows in (source, partner))
            rows = columns.settle(rules.blend(start, end, gap[new]), x.dtype)
            if categories is not None:
                rows[:, columns.categorical] = categories[source[new]]
            return rows

        return self._result(source, partner, gap, blended)

    def cleaned(self, grown: Resampled, clean: Callable[[Tensor, Tensor], Resampled]) -> Resampled:
        """The rows of ``grown`` that ``clean`` keeps, by the distances that chose the partners."""
        if not self.columns.has_categories:
            return grown.then(clean)
        classes = list(self.gains) or [rarest_class(self.y)]
        points = self.columns.points(self.x, self.y, classes, of=as_matrix(grown.x))
        kept = clean(points, grown.y).source
        return Resampled(*(field[kept] for field in grown))

    def _categories(self, found: dict[int, Anchors]) -> Tensor:
        """For each input row that is an anchor, the categories that its new rows take."""
        categories = self.x.detach()[:, self.columns.categorical]
        for anchors in found.values():
            categories[anchors.rows] = self.columns.vote(self.x.detach(), anchors.partners)
        return categories

    def _result(
        self, source: Tensor, partner: Tensor, gap: Tensor, make: Callable[[slice], Tensor]
    ) -> Resampled:
        """The real rows, then the new ones. If dense, ``make`` builds those a slice at a time."""
        x, y = self.x, self.y
        if x.is_sparse:
            indices, values = sparse.blend_rows(x.to(exact_float(x)), source, partner, gap)
            values = self.columns.settle(values, x.dtype, indices[1])
            rows = sparse.append_rows(x, indices, values, len(source))
        elif x.requires_grad:
            rows = torch.cat([x, make(slice(None))]).view(-1, *self.row_shape)
        else:
            rows = allocate((len(x) + len(source), x.shape[1]), x)
            rows[: len(x)] = x
            for block in blocks(len(source), BLOCK // x.shape[1]):
                rows[len(x) :][block] = make(block)
            rows = rows.view(-1, *self.row_shape)
        real = torch.arange(len(x), device=x.device)
        gap = torch.cat([gap.new_zeros(len(x), *gap.shape[1:]), gap])
        return Resampled(
            rows,
            torch.cat([y, y.index_select(0, source)]),
            torch.cat([real, source]),
            torch.cat([torch.full_like(real, -1), partner]),
            gap if gap.ndim == 1 else gap.view(rows.shape),
        )
