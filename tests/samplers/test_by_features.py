import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.utils import data

import imbtrain as it
from imbtrain.functional import cluster_undersample, enn
from imbtrain.samplers.indices import Blend
from tests.samplers.cases import BUILDERS, ROWS, X, Y
from tests.support import PlainModule, blobs


def blends(sampler):
    return [index for index in sampler if isinstance(index, Blend)]


def test_cluster_quotas_are_those_of_the_function_with_fresh_rows_each_epoch():
    x, home = blobs([300, 300, 300], spread=20)
    y = ((home == 0) & (torch.arange(900) % 8 == 0)) | ((home == 1) & (torch.arange(900) % 90 == 0))
    kept = cluster_undersample(x, y, ratio=0.3, generator=torch.Generator().manual_seed(0)).source
    sampler = it.ClusterSampler(x, y, 0.3)
    first, second = list(sampler), list(sampler)
    assert home[first].bincount().equal(home[kept].bincount())
    assert home[second].bincount().equal(home[kept].bincount())
    assert set(first) != set(second)


def test_partners_are_near_neighbours_of_the_same_class():
    made = blends(it.SMOTESampler(X, Y, k=3, seed=0))
    assert len(made) == 900 - len(Y)
    for label in (1, 2):
        rows = np.flatnonzero(label == Y)
        nearest = rows[NearestNeighbors(n_neighbors=3).fit(X[rows]).kneighbors()[1]]
        pairs = {
            (row, other) for row, others in zip(rows, nearest, strict=True) for other in others
        }
        assert {(b.source, b.partner) for b in made if Y[b.source] == label} <= pairs


def test_adasyn_blends_in_proportion_to_the_other_classes_around_a_row():
    x, y = blobs([2000, 60], spread=0.8)
    others = (y[NearestNeighbors(n_neighbors=5).fit(x).kneighbors()[1]] == 0).sum(1) * y
    used = torch.tensor([b.source for b in blends(it.ADASYNSampler(x, y, guard=False))])
    assert (used.bincount(minlength=len(y)) - 1940 * others / others.sum()).abs().max() <= 1


def test_a_lone_row_is_copied_with_one_warning():
    with pytest.warns(UserWarning, match="k=5") as caught:
        sampler = it.SMOTESampler(X[:10], [0] * 9 + [1])
    assert len(caught) == 1
    assert {(b.source, b.partner) for b in blends(sampler)} == {(9, 9)}


def test_an_undersampler_supplies_the_real_rows():
    kept = enn(X, Y).source
    under = it.ClusterSampler(X, Y, 0.25, rows=kept, seed=0)
    drawn = list(it.SMOTESampler(X, Y, undersampler=under, seed=0))
    assert Y[[getattr(i, "source", i) for i in drawn]].bincount().tolist() == [92] * 3
    assert sorted(i for i in drawn if isinstance(i, int)) == sorted(under)
    assert {i.partner for i in drawn if isinstance(i, Blend)} <= set(kept.tolist())
    with pytest.raises(ValueError, match="other labels"):
        it.SMOTESampler(X, Y.flip(0), undersampler=BUILDERS["under"]())


def test_synthetic_samplers_ask_for_interpolated():
    for dataset in (ROWS, data.Subset(it.Interpolated(ROWS), range(len(ROWS)))):
        with pytest.raises(TypeError, match="Interpolated"):
            it.DataLoader(dataset, sampler=BUILDERS["smote"]())
    with pytest.raises(TypeError, match="Interpolated"):
        list(data.DataLoader(list(ROWS), sampler=BUILDERS["smote"]()))


def test_one_field_is_blended_and_the_rest_follow_the_source():
    x, blend = torch.tensor([[0.0, 0, 3], [8, 1, 4]]), Blend(0, 1, 0.75)
    item = it.Interpolated(data.TensorDataset(x, torch.ones(2), x[:, 0]), discrete=[1, 2])[blend]
    assert [part.tolist() for part in item] == [[6, 1, 4], 1, 0]
    pixels = [{"image": np.full(2, v, np.uint8), "label": 1} for v in (255, 0)]
    image = it.Interpolated(pixels)[blend]["image"]
    assert (image.dtype, image.tolist()) == (np.uint8, [64, 64])


def test_token_ids_are_never_blended():
    tokens = it.Interpolated(data.TensorDataset(X.long(), Y))
    for kind in (it.DataLoader, data.DataLoader):
        with pytest.raises(TypeError, match="token ids"):
            list(kind(tokens, 8, sampler=BUILDERS["smote"]()))


def test_hard_rows_are_favoured_and_the_weights_undo_it():
    x, y = blobs([5000, 20])
    loss = (2 * x[:, 0]).exp().clamp(max=200)
    sampler = it.HardNegativeSampler(y, 0.1, seed=0)
    sampler.update(loss.sqrt())
    loader = it.DataLoader(sampler.wrap(data.TensorDataset(loss, y)), 220, sampler=sampler)
    drawn, labels, weights = map(
        torch.cat, zip(*(b for _ in range(200) for b in loader), strict=True)
    )
    common, truth = labels == 0, loss[y == 0].mean().item()
    assert drawn[common].mean() > 2 * truth
    assert (weights * drawn)[common].mean().item() == pytest.approx(truth, rel=0.02)
    assert weights[common].mean().item() == pytest.approx(1, rel=0.02)
    assert weights.max() <= 1 / 0.3
    assert (weights[~common] == 1).all()
    assert sampler.logit_offset().equal(it.UnderSampler(y, 0.1).logit_offset())


def test_persistent_workers_see_new_weights():
    sampler = it.HardNegativeSampler(Y, seed=0)
    rows = sampler.wrap([{"x": x, "label": y} for x, y in ROWS])
    loader = data.DataLoader(rows, 100, sampler=sampler, num_workers=1, persistent_workers=True)
    assert (next(iter(loader))["weight"] == 1).all()
    sampler.update(X[:, 0].exp())
    assert next(iter(loader))["weight"].std() > 0.1


def test_hard_negatives_without_scores_warn_and_with_zero_scores_are_uniform():
    sampler = it.HardNegativeSampler(Y, seed=0)
    sampler.set_epoch(2)
    with pytest.warns(UserWarning, match="RefreshSampler"):
        unscored = list(sampler)
    sampler.update(torch.zeros(len(Y)))
    sampler.set_epoch(2)
    assert list(sampler) == unscored


def test_embed_gives_the_heads_input_and_leaves_the_model_as_it_was(device):
    model = PlainModule(outputs=3).to(device)
    model.encoder.append(nn.Dropout(0.5))
    model.encoder[0].eval()
    features, labels = it.embed(model, data.DataLoader(ROWS, 100)).tensors
    assert [part.training for part in model.encoder] == [False, True, True, True]
    assert not model.head._forward_pre_hooks
    torch.testing.assert_close(features, model.eval().encoder(X.to(device)).relu().detach().cpu())
    assert labels.equal(Y)
    from_dicts = it.embed(model, [{"inputs": X, "label": Y}], "head")
    torch.testing.assert_close(from_dicts.tensors[0], features)


@pytest.mark.parametrize("kind", [it.DataLoader, data.DataLoader])
def test_embed_refuses_rows_out_of_order(kind):
    with pytest.raises(ValueError, match="line up"):
        it.embed(PlainModule(), kind(ROWS, 8, shuffle=True))


def test_embed_refuses_a_shuffle_inside_a_batch_sampler():
    batches = data.BatchSampler(data.RandomSampler(ROWS), 8, drop_last=False)
    with pytest.raises(ValueError, match="line up"):
        it.embed(PlainModule(), data.DataLoader(ROWS, batch_sampler=batches))


def test_embed_asks_for_a_loader_when_given_a_dataset():
    with pytest.raises(TypeError, match="Pass DataLoader"):
        it.embed(PlainModule(), ROWS)


@pytest.mark.parametrize("dataset", [ROWS, X.numpy(), list(ROWS), data.ConcatDataset([ROWS])])
def test_torchs_loader_names_the_remedy_when_interpolated_is_left_out(dataset):
    with pytest.raises(TypeError, match=r"Interpolated\(dataset\)"):
        list(data.DataLoader(dataset, 64, sampler=it.SMOTESampler(X, Y)))


def test_scores_may_be_a_column_as_the_loss_of_one_logit_is():
    flat, column = (it.HardNegativeSampler(Y, seed=0) for _ in range(2))
    flat.update(X[:, 0].abs())
    column.update(X[:, :1].abs())
    assert list(flat) == list(column)
