"""What would make test rows look too good is found, and ordinary tables pass."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.special import expit
from sklearn import datasets

import imbtrain as it
from imbtrain.data import CostOptions, DataOptions
from imbtrain.data.source import Source
from imbtrain.data.streaming import StreamSource
from imbtrain.training.splits import folds, hold_out
from tests.support import payments, shared_file

TABLE = payments(2000)
FRAUD = (TABLE.label == "fraud").to_numpy()
STRAYS = np.isin(np.arange(2000), [0, 3, 1000])
NOISE = np.random.default_rng(0).random(2000)


def source(frame, target="label", costs=None, **options):
    return Source.read(frame, DataOptions(target=target, **options), costs or CostOptions(), 0)


def on_both_sides(splits, name):
    train, test = (part.table.frame[name] for part in (splits.tables.train, splits.tables.test))
    return set(train) & set(test)


LEAKS = {
    "a Yes/No copy": np.where(FRAUD, "Yes", "No"),
    "a copy with strays": np.where(FRAUD ^ STRAYS, "closed", "open"),
    "a copy with 2% flipped": 1 * (FRAUD ^ (NOISE < 0.02)),
    "a refund": np.where(FRAUD ^ STRAYS, TABLE.amount, 0),
    "a refund for most": np.where(FRAUD & (NOISE < 0.7), TABLE.amount, 0),
    "a date of the chargeback": TABLE.day.where(FRAUD),
    "a reason": np.where(FRAUD, [f"reason {i % 7}" for i in range(2000)], "none"),
    "a score made from the label": FRAUD + NOISE,
    "a band": np.where(FRAUD, NOISE, np.sign(TABLE.amount - 150) * (2 + NOISE)),
    "a reason for most": np.where(FRAUD & (NOISE < 0.8), TABLE.shop, "-"),
    "a flag for most": np.where(FRAUD & (NOISE < 0.7), "Yes", "No"),
    "a count for most": np.where(FRAUD & (NOISE < 0.7), 9 * NOISE, -1),
    "empty for the rare class": TABLE.amount.where(~FRAUD),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_column_that_gives_the_label_away_stops_until_it_is_named(leak):
    table = TABLE.assign(later=LEAKS[leak])
    with pytest.raises(ValueError, match=r"'later' alone.*data\.drop.*data\.keep"):
        source(table)
    assert "later" in source(table, keep="later").found.features
    assert "later" not in source(table, drop="later").found.features


def test_the_estimator_stops_too_and_for_many_classes():
    with pytest.raises(ValueError, match="'code' alone"):
        it.ImbalancedClassifier().fit(
            TABLE.assign(code=TABLE.shop.str.len() + 2 * (TABLE.shop == "fuel")).drop(
                columns="shop"
            ),
            TABLE.shop,
        )


@pytest.mark.parametrize("marked", [["fraud"], ["fraud", "error"]])
def test_a_flag_for_some_of_many_classes(marked):
    label = TABLE.label.mask(NOISE < 0.05, "error")
    with pytest.raises(ValueError, match="'later' alone"):
        source(TABLE.assign(label=label, later=label.isin(marked)))


def test_a_flag_for_any_rare_class_in_a_large_table():
    rng = np.random.default_rng(0)
    label = rng.choice(["a", "b", "ok"], 30_000, p=[0.1, 0.1, 0.8])
    frame = pd.DataFrame({"x": rng.normal(size=30_000), "ticket": label != "ok", "label": label})
    with pytest.raises(ValueError, match="'ticket' alone gives the label away"):
        source(frame)


def test_a_cost_that_many_common_rows_have_too():
    table = TABLE.assign(loss=TABLE.amount * (FRAUD | (NOISE < 0.3)))
    costs = CostOptions(fp=1, fn="loss")
    assert source(table, costs=costs).splits().schema.costs.typical
    assert not source(table, costs=costs, keep="loss").splits().schema.costs.typical


def test_products_with_fixed_prices_are_no_copies():
    rng = np.random.default_rng(0)
    for products in (100, 1000):
        product = rng.integers(products, size=4000)
        label = rng.random(4000) < np.where(product % 10 == 0, 0.6, 0.005)
        table = pd.DataFrame(
            {"product": product.astype(str), "price": rng.random(products)[product]}
        )
        assert is_untouched(source(table.assign(label=label)).found)


@pytest.mark.parametrize(
    ("sizes", "sick"), [([150] * 18, 6), ([30] * 100, 4), ([300] * 8 + [4] * 292, 75)]
)
def test_few_or_uneven_ids_are_found_once_dropped(sizes, sick):
    rng, patient = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    label = np.isin(patient, np.linspace(0, len(sizes) - 2, sick).astype(int))
    table = pd.DataFrame({"patient": patient, "x": rng.random(len(label)), "label": label})
    table["patient"] = "p" + table.patient.astype(str)
    assert source(table, drop="patient").found.ids == ["patient"]
    assert not source(table, drop="patient", independent=True).found.ids


def test_a_panel_of_customers_over_time():
    table = TABLE.assign(month=np.arange(2000) // 200, customer=np.arange(2000) % 200)
    data = {"target": "label", "time": "month", "group": "customer", "drop": "ref"}
    assert it.ImbalancedClassifier(ensemble={"steps": 20}, data=data).fit(table).run_
    with pytest.raises(ValueError, match=r"every group of \['customer'\] began before"):
        source(table, time="month", group="customer").splits()


def test_a_strong_column_at_one_in_a_thousand_is_judged_on_all_rows():
    rng, y = np.random.default_rng(0), np.arange(100_000) < 100
    assert source(pd.DataFrame({"x": rng.normal(size=len(y)) + 5 * y, "label": y})).found.features


@pytest.mark.parametrize("otherwise", [0, np.nan, -1])
def test_a_realised_cost_is_known_despite_strays(otherwise):
    loss = np.where(FRAUD ^ STRAYS, TABLE.amount, otherwise)
    costs = CostOptions(fp=1, fn="loss")
    whole = source(TABLE.assign(loss=loss), costs=costs).whole(validate=False)
    assert whole.schema.costs.typical == pytest.approx({"loss": np.nanmean(loss[FRAUD])})
    assert not source(TABLE, costs=CostOptions(fp=1, fn="amount")).splits().schema.costs.typical


def test_a_cost_that_is_only_far_larger_for_one_class():
    table = TABLE.assign(loss=NOISE + 100 * FRAUD)
    assert source(table, costs=CostOptions(fp=1, fn="loss")).splits().schema.costs.typical
    with pytest.raises(ValueError, match="prices every class"):
        source(table, costs=CostOptions(fp="loss", fn="loss")).splits()


COPIED = {
    "all, three times": np.tile(np.arange(2000), 3),
    "a tenth": np.r_[:2000, :200],
    "the rare rows, up to balance": np.r_[:2000, np.tile(np.flatnonzero(FRAUD), 6)],
}


@pytest.mark.parametrize("ids", ["copied", "new"])
@pytest.mark.parametrize("how", COPIED)
def test_copies_stay_on_one_side(how, ids):
    table = TABLE.assign(origin=range(2000)).iloc[COPIED[how]]
    table = table if ids == "copied" else table.assign(ref=[f"r{i}" for i in range(len(table))])
    splits = source(table, drop="origin", positive="fraud").splits()
    assert not on_both_sides(splits, "origin")
    assert not splits.schema.ids
    assert "ref" in splits.schema.left_out


def test_an_ensembles_folds_keep_sparse_copies_apart():
    rng = np.random.default_rng(0)
    x, y = rng.poisson(0.2, (300, 60)), rng.random(300) < 0.2
    model = it.ImbalancedClassifier(ensemble={"steps": 20, "folds": 2})
    held = model.fit(csr_array(np.tile(x, (3, 1))), np.tile(y, 3)).run_.model.held_out
    assert it.functional.metrics.roc_auc(held.probs, np.tile(y, 3)) < 0.62


def visits(ids, flipped=0.0):
    rng, patient = np.random.default_rng(0), np.arange(3200) % 400
    table = pd.DataFrame(rng.normal(size=(400, 3))[patient] + rng.normal(0, 0.1, (3200, 3)))
    label = (rng.random(400) < 0.12)[patient] ^ (rng.random(3200) < flipped)
    return table.assign(patient=ids(patient), label=label, day=np.arange(3200) // 8)


@pytest.mark.parametrize("options", [{}, {"drop": "patient"}])
@pytest.mark.parametrize("flipped", [0, 0.02])
@pytest.mark.parametrize("ids", [lambda i: 7 * i + 1000, lambda i: [f"p{n}" for n in i]])
def test_an_id_whose_rows_share_a_label_stays_on_one_side(ids, flipped, options):
    splits = source(visits(ids, flipped), **options).splits()
    assert splits.schema.ids == ["patient"]
    assert not on_both_sides(splits, "patient")
    assert on_both_sides(source(visits(ids), keep="patient").splits(), "patient")


@pytest.mark.parametrize("leak", ["id", "copies"])
def test_a_stream_deals_them_together_too(leak, tmp_path):
    table = visits(lambda i: i).rename(columns=str)
    table = table if leak == "id" else pd.concat([table.head(400)] * 3)
    table.to_parquet(path := tmp_path / "t.parquet")
    options = DataOptions(path=str(path), target="label", stream=True)
    assert not on_both_sides(StreamSource(options, CostOptions(), 0).splits(), "patient")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_group_that_spans_the_cut_off_is_not_tested(streamed, tmp_path):
    table = TABLE.assign(time=np.arange(2000), customer=(np.arange(2000) + 90 * NOISE) // 10)
    table.to_parquet(path := tmp_path / "t.parquet")
    options = DataOptions(path=str(path), target="label", group="customer", time="time")
    reading = options, CostOptions(), 0
    splits = (StreamSource(*reading) if streamed else Source.read(path, *reading)).splits()
    test = splits.tables.test.table.frame
    earlier = table[table.time < 1500 if streamed else table.time < 1600]
    assert not set(test.customer) & set(earlier.customer)
    assert len(test) > 300
    assert "began before" in splits.schema.notes[-1] + splits.schema.notes[1]


def test_inner_folds_take_groups_and_times_together():
    times, labels = np.arange(2000), FRAUD
    groups = (times + 90 * NOISE) // 10
    order = {"groups": groups, "times": times}
    for train, held in [*folds(labels, 4, **order), hold_out(labels, 0.2, **order)]:
        assert times[train].max() < times[held].min()
        assert not set(groups[train]) & set(groups[held])


def test_a_test_file_loses_its_copies_of_training_rows(tmp_path):
    pd.concat([TABLE.head(100), payments(400, seed=1)]).to_csv(path := tmp_path / "t.csv")
    assert len(source(TABLE, test_path=str(path)).splits().test) == 400
    TABLE.to_parquet(path := tmp_path / "t.parquet")
    with pytest.raises(ValueError, match="copies of training rows"):
        source(TABLE, test_path=str(path)).splits()


def is_untouched(found):
    return not (found.ids or found.has_copies)


@pytest.mark.parametrize(("columns", "levels"), [(3, 3), (4, 5), (5, 6), (6, 6)])
@pytest.mark.parametrize("strength", [1, 6])
def test_rows_that_repeat_by_chance_are_no_copies(columns, levels, strength):
    rng = np.random.default_rng(0)
    codes = rng.choice(levels, (5000, columns), p=rng.dirichlet([3] * levels))
    odds = strength * (rng.normal(size=(columns, levels))[range(columns), codes].sum(1))
    label = rng.random(5000) < expit(odds - np.quantile(odds, 0.93))
    table = pd.DataFrame(codes).map("v{}".format).assign(label=label)
    assert is_untouched(source(table).found)
    # Nor are they when other columns follow from these, as a state does from a city.
    assert strength > 1 or is_untouched(
        source(table.join(table.iloc[:, :-1].add_prefix("of"))).found
    )


@pytest.mark.parametrize("kept", [1, 30])
@pytest.mark.parametrize("ids", [50, 1000, 10_000])
def test_ids_with_honest_signal_are_no_groups(ids, kept):
    rng = np.random.default_rng(0)
    merchant = rng.integers(ids, size=30_000)
    label = rng.random(30_000) < expit(rng.normal(-4, 2, ids))[merchant]
    table = pd.DataFrame({"merchant_id": merchant, "x": rng.random(30_000), "label": label})
    table = table.assign(w=np.where(label, 1, kept))[label | (rng.random(30_000) < 1 / kept)]
    assert is_untouched(source(table, weight="w").found)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_small_separable_tables_pass(name):
    table = getattr(datasets, f"load_{name}")(as_frame=True).frame
    assert is_untouched(source(table, "target").found)
    assert is_untouched(source(table, "target", positive=0).found)


def test_no_real_table_is_stopped():
    for path in sorted(shared_file("pc1.parquet").parent.glob("*.parquet")):
        table = pd.read_parquet(path)
        assert not source(table, "target" if "target" in table else "target_1").found.ids


@pytest.mark.parametrize(
    ("names", "frauds"),
    [(("fraud", "honest"), 700), (("a", "b"), 700), (("fraud", "clean"), 850), ((1, 0), 900)],
)
def test_a_downsampled_log_does_not_make_the_common_class_the_rare_one(names, frauds):
    table = pd.DataFrame({"x": NOISE[:1000], "label": np.where(np.arange(1000) < frauds, *names)})
    with pytest.raises(ValueError, match=r"data\.positive"):
        source(table, true_rate=0.001)
