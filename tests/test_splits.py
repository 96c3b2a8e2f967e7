import hashlib
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.datasets import ImageFolder

import redomain
from redomain.config.settings import Split
from redomain.data import splits

DOMAINBED = {"split.rule": "domainbed"}


def make_samples(sizes):
    rows = [(f"d{d}", f"c{i % 3}", f"{d}-{i}") for d, size in enumerate(sizes) for i in range(size)]
    return pd.DataFrame(rows, columns=["domain", "class_name", "sha256"]).assign(group=None)


def assign_roles(rows, target, seed, split, **options):
    rows = rows.assign(original_sha256=rows["sha256"])
    return splits.assign_roles(rows, rows["domain"].eq(target).to_numpy(), seed, split, **options)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_domainbed_split_matches_reference_implementation(images, tmp_path, seed):
    root = shutil.copytree(images, tmp_path / "data")
    (root / "blue/bar").rename(root / "blue/disc-like")  # `-` sorts before `/`
    (root / "blue/disc/3.png").rename(root / "blue/disc/Z.PNG")
    split = pd.read_parquet(redomain.split(root, tmp_path / "s.parquet", "green", seed, DOMAINBED))
    for domain_index, domain in enumerate(["blue", "green", "red"]):
        paths = [path.removeprefix(f"{root}/") for path, _ in ImageFolder(root / domain).samples]
        keys = list(range(len(paths)))
        domain_seed = int(hashlib.md5(str((seed, domain_index)).encode()).hexdigest(), 16) % 2**31
        np.random.RandomState(domain_seed).shuffle(keys)
        roles, held_out_count = split.set_index("path")["role"], int(0.2 * len(keys))
        held_out_role, remaining_role = (
            ("unused", "test") if domain == "green" else ("val", "train")
        )
        assert {roles[paths[key]] for key in keys[:held_out_count]} == {held_out_role}
        assert {roles[paths[key]] for key in keys[held_out_count:]} == {remaining_role}


def test_domainbed_split_matches_recorded_indices():
    roles = assign_roles(make_samples([20, 30]), "d0", 1, Split("domainbed"))
    assert np.flatnonzero(roles[:20] == "unused").tolist() == [8, 9, 15, 18]
    assert np.flatnonzero(roles[20:] == "val").tolist() == [2, 3, 13, 16, 18, 24]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.integers(9, 60), min_size=2, max_size=4), st.integers(0, 2**31 - 1))
def test_stratified_split_holds_out_20_percent_per_domain_and_class(sizes, seed):
    rows = make_samples(sizes)
    rows["role"] = assign_roles(rows, "d0", seed, Split())
    for (domain, _), roles in rows.groupby(["domain", "class_name"])["role"]:
        held_out = round(len(roles) / 5)
        expected = {"val": held_out, "train": len(roles) - held_out}
        assert roles.value_counts().to_dict() == (
            {"test": len(roles)} if domain == "d0" else expected
        )


def test_duplicates_never_span_train_validation_or_target():
    rows = make_samples([30, 60, 60])
    rows.loc[30:39, "sha256"] = rows["sha256"][:10].to_numpy()  # of the target
    rows.loc[90:129, "sha256"] = rows["sha256"][50:90].to_numpy()  # of another source
    rows["role"] = assign_roles(rows, "d0", 0, Split())
    assert set(rows["role"][30:40]) == {"unused"}
    assert rows[rows["role"] != "unused"].groupby("sha256")["role"].nunique().max() == 1


def test_seeds_give_different_splits():
    first, second = (assign_roles(make_samples([30, 60]), "d0", seed, Split()) for seed in (0, 1))
    assert (first != second).any()


def test_empty_validation_set_raises_error():
    with pytest.raises(redomain.RedomainError, match="no image is left for validation"):
        assign_roles(make_samples([3, 3]), "d0", 0, Split())


def test_two_images_per_class_suffice_for_validation():
    assert (assign_roles(make_samples([6, 6]), "d0", 0, Split()) == "val").sum() == 3


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 1000), st.sampled_from(["stratified", "domainbed", "official"]))
def test_duplicates_and_groups_have_one_role_under_every_rule(seed, rule):
    rng, rows = np.random.default_rng(seed), make_samples([20, 90, 90])
    rows.loc[rng.choice(200, 20), "sha256"] = rows["sha256"].to_numpy()[rng.choice(200, 20)]
    rows.loc[rng.choice(200, 40), "group"] = rng.integers(15, size=40).astype(str)
    official = rng.random(200) < 0.2 if rule == "official" else None
    rows["role"] = assign_roles(rows, "d0", seed, Split(rule), official=official)
    assert set(rows["role"][:20]) <= {"test", "unused"}
    assert "test" not in set(rows["role"][20:])
    for key in ("sha256", "group"):
        assert rows[rows["role"] != "unused"].groupby(key)["role"].nunique().max() == 1


def test_benchmark_split_is_not_deduplicated():
    rows = make_samples([20, 30])
    expected = assign_roles(rows, "d0", 0, Split("domainbed"))
    roles_with_duplicates = assign_roles(
        rows.assign(sha256="x"), "d0", 0, Split("domainbed"), is_benchmark=True
    )
    assert (roles_with_duplicates == expected).all()
