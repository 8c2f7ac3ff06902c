"""Logits line up with their targets as torch's own losses have it."""

import pytest
import torch
from torch.nn import functional as F

from imbtrain.layout import match_shapes


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("items", [(6,), (6, 5), (6, 5, 4), (1, 3), (3, 3)])
def test_rows_tokens_and_pixels(items, axis, is_soft):
    torch.manual_seed(0)
    logits = torch.randn(items[0], 3, *items[1:])
    target = torch.randn_like(logits).softmax(1) if is_soft else torch.randint(3, items)
    expected = F.cross_entropy(logits, target, reduction="none").flatten()
    logits, target = logits.movedim(1, axis), target.movedim(1, axis) if is_soft else target
    layout = match_shapes(logits.shape, target.shape, [axis])
    rows = layout.rows(target) if is_soft else target.flatten()
    torch.testing.assert_close(
        F.cross_entropy(layout.rows(logits), rows, reduction="none"), expected
    )


def test_several_labels_a_row_are_each_a_binary_problem():
    logits = torch.arange(12.0).view(4, 3)
    layout = match_shapes(logits.shape, logits.shape, multilabel=True)
    assert torch.equal(layout.rows(logits), logits.view(-1, 1))


@pytest.mark.parametrize("target", [(5,), (4, 2), (3, 4)])
def test_other_shapes_do_not_fit(target):
    assert match_shapes(torch.Size([4, 3]), torch.Size(target)) is None
