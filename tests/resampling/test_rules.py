import numpy as np
import pytest
import torch
from scipy.stats import mode

from imbtrain.functional import rules


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("k", [1, 2, 5])
def test_the_majority_vote_is_the_mode_and_skips_missing_neighbours(k):
    lists = torch.randint(4, (500, k), generator=seeded())
    labels = torch.randint(4, (500,), generator=seeded(1))
    padded = torch.cat([lists, torch.full((500, 3), -1)], 1)
    np.testing.assert_equal(
        rules.outvoted(labels, padded).numpy(), mode(lists, 1)[0] != labels.numpy()
    )
    assert torch.equal(rules.outvoted(labels, padded, "all"), (lists != labels[:, None]).any(1))


def test_anchors_come_up_in_proportion_even_in_small_draws():
    weights, generator = torch.tensor([0.0, 1e-3, 3e-3, 0.0, 6e-3, 0.0]), seeded()
    drawn = torch.cat([rules.draw_anchors(weights, 2, generator) for _ in range(2000)])
    shares = drawn.bincount(minlength=6) / len(drawn)
    assert shares.tolist() == pytest.approx([0, 0.1, 0.3, 0, 0.6, 0], abs=0.02)
    assert not shares[weights == 0].any()


def test_a_large_draw_does_not_overflow():
    drawn = rules.draw_anchors(torch.ones(10**6), 2 * 10**6, seeded())
    assert drawn.bincount().unique().tolist() == [2]


def test_partners_come_from_the_available_entries():
    lists = torch.arange(4).expand(3, 500, 4)
    drawn = rules.draw_partners(lists, seeded(), torch.tensor([[0], [2], [4]]))
    assert [row.unique().tolist() for row in drawn] == [[0], [0, 1], [0, 1, 2, 3]]


def test_no_rule_reads_a_value_on_the_host():
    # Meta tensors have shapes but no values, so a read would raise.
    labels = torch.empty(9, dtype=torch.int64, device="meta")
    lists = labels[:, None].expand(9, 5)
    others = rules.count_others(labels, lists)
    results = [
        rules.adasyn_weights(others, 5),
        rules.borderline_weights(others, 5),
        rules.is_outlier(others, 5),
        rules.outvoted(labels, lists),
        rules.in_tomek_link(labels, labels),
        rules.draw_anchors(others.float(), 9, seeded()),
        rules.draw_partners(lists, seeded(), others),
    ]
    assert {result.shape for result in results} == {(9,)}
