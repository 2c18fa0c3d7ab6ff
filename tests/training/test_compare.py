import csv
import io
import re

import numpy as np
import pytest
from scipy import stats

from polyvote.models.fitting import LabelledOutputs
from polyvote.training.comparison.cross_validation import make_folds
from polyvote.training.comparison.results import Trial, paired_bootstrap, summarise
from polyvote.training.datasets import list_samples
from tests.datasets.builders import saved_again, texture
from tests.training.conftest import TINY, write_tinted

QUICK = *TINY, "--members", 2, "--epochs", 1, "--copies", 1, "--folds", 2


def write_table(data, column):
    rows = [f"{path},{path.parent.name},{n % 6}" for n, path in enumerate(sorted(data.glob("*/*")))]
    (table := data.with_suffix(".csv")).write_text("\n".join([f"path,label,{column}", *rows]))
    return table


def held_out_of(fold):
    return [sample for sample in fold.samples if sample.split == "test"]


def test_recipes_share_networks_and_a_second_run_trains_nothing(cli, data, home):
    first = cli("compare", data, "--recipe", "re", "--recipe", "pep-all", *QUICK, "--json")
    assert first.err.count("4 networks to train") == 2
    plain, pep = first.json()["results"]
    assert (plain["networks"], pep["networks"], plain["images"], plain["folds"]) == (2, 4, 60, 2)
    assert list(plain["rules"]) == ["mean", "weighted", "majority", "ridge", "irv", "stv"]
    assert plain["accuracy_by_members"][1] == plain["rules"]["mean"]["accuracy"]
    [difference] = first.json()["bootstrap"]
    gain = pep["rules"]["mean"]["accuracy"] - plain["rules"]["mean"]["accuracy"]
    assert difference["difference"] == pytest.approx(gain)
    assert not list(home.rglob("*.safetensors"))

    again = cli("compare", data, "--recipe", "pep-all", *QUICK, "--csv")
    assert "to train" not in again.err
    *rows, one, two = csv.DictReader(io.StringIO(again.out))
    assert [float(row["accuracy"]) for row in (one, two)] == pep["accuracy_by_members"]
    assert {row["fusion"]: float(row["euc"]) for row in rows} == {
        r: s["euc"] for r, s in pep["rules"].items()
    }


def test_several_data_sets_and_one_fold_as_a_table(cli, data, tmp_path):
    other = write_tinted(tmp_path / "other", seed=1)
    printed = cli(
        "compare",
        data,
        other,
        "--recipe",
        "re",
        "--recipe",
        "default",
        *QUICK,
        "--fold",
        1,
        "--report",
        tmp_path / "r.html",
    )
    assert re.findall("<h2>(.*)</h2>", (tmp_path / "r.html").read_text())[:3] == [
        "Differences between recipes",
        "re on data",
        "default on data",
    ]
    assert "fold 2" not in printed.err
    assert printed.out.splitlines()[-1].split()[:3] == ["(all)", "default", "re"]


def test_each_image_is_tested_once_and_groups_stay_together(data):
    folds = make_folds(list_samples(write_table(data, "group")), 3).values()
    assert sorted(s.path for fold in folds for s in held_out_of(fold)) == sorted(data.glob("*/*"))
    assert sum(len({sample.group for sample in held_out_of(fold)}) for fold in folds) == 6


def test_given_folds_and_a_given_test_split_are_kept(data, tmp_path):
    folds = make_folds(list_samples(write_table(data, "fold")), 2)
    assert [{s.fold for s in held_out_of(fold)} for fold in folds.values()] == [
        {str(n)} for n in range(6)
    ]
    write_tinted(tmp_path / "split" / "train")
    write_tinted(tmp_path / "split" / "test", per_class=2, seed=1)
    [only] = make_folds(list_samples(tmp_path / "split"), 5).values()
    assert len(held_out_of(only)) == 6


def test_folds_leave_a_given_test_split_alone(data):
    rows = [
        f"{p},{p.parent.name},{n % 2},{'' if n % 5 else 'test'}"
        for n, p in enumerate(data.glob("*/*"))
    ]
    (table := data.with_suffix(".csv")).write_text("\n".join(["path,label,fold,split", *rows]))
    assert [len(fold.samples) for fold in make_folds(list_samples(table), 5).values()] == [48, 48]


def test_a_group_that_spans_given_folds_is_reported(cli, data):
    rows = [f"{p},{p.parent.name},{n % 2},{n // 2}" for n, p in enumerate(data.glob("*/*"))]
    (table := data.with_suffix(".csv")).write_text("\n".join(["path,label,fold,group", *rows]))
    assert "group" in cli("compare", table, "--recipe", "re", *QUICK, fails=True).err


def test_a_fold_of_one_class_has_an_accuracy_but_no_euc():
    answers = np.array([[[0.9, 0.1], [0.2, 0.8]]])
    trial = Trial(
        "d",
        "r",
        "mean",
        LabelledOutputs(answers, np.array([0, 1])),
        LabelledOutputs(answers, np.array([0, 0])),
        [1],
        1,
    )
    score = summarise([trial]).results[0].rules["mean"]
    assert (score.accuracy, score.euc) == (0.5, None)


def test_the_bootstrap_agrees_with_scipys():
    ours, theirs = np.random.default_rng(0).random((2, 400)) < [[0.9], [0.8]]
    found = paired_bootstrap(ours, theirs, "d", "ours", "theirs")
    wanted = stats.bootstrap([ours * 1.0 - theirs], np.mean, method="percentile", rng=0)
    assert found.interval == pytest.approx(tuple(wanted.confidence_interval), abs=0.005)
    assert found.p_value == pytest.approx(2 * (wanted.bootstrap_distribution <= 0).mean(), abs=0.01)
    assert paired_bootstrap(ours, ours, "d", "a", "b").p_value == 1


def test_six_wins_in_six_data_sets_give_wilcoxons_exact_p():
    def trial(data, recipe, wrong):
        truth = np.arange(20) % 2
        answers = LabelledOutputs(
            (np.eye(2)[truth ^ (np.arange(20) < wrong)] * 0.8 + 0.1)[None], truth
        )
        return Trial(str(data), recipe, "mean", answers, answers, [1], 1)

    trials = [
        trial(n, recipe, wrong) for n in range(1, 7) for recipe, wrong in (("a", n), ("b", 0))
    ]
    [test] = summarise(trials).wilcoxon
    assert (test.recipe, test.difference, test.p_value) == ("b", pytest.approx(0.175), 2 / 64)


def test_near_duplicates_share_a_fold(tmp_path):
    for n in range(60):
        (folder := tmp_path / "ab"[n // 30]).mkdir(exist_ok=True)
        (folder / f"{n // 3}-{n}.jpg").write_bytes(saved_again(texture(n // 3), quality=60 + n % 3))
    folds = make_folds(list_samples(tmp_path), 5).items()
    tested = {
        (s.path.name.split("-")[0], k) for k, own in folds for s in own.samples if s.split == "test"
    }
    assert len(tested) == 20
