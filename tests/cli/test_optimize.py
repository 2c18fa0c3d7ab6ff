import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from polyvote import Ensemble
from polyvote.common.errors import EngineError
from polyvote.common.files import hash_file
from polyvote.common.options import EngineOptions
from polyvote.common.records import Reference
from polyvote.engines.selection import select_plan
from polyvote.models.gate import load_probes
from polyvote.models.variants import load_check, save_check
from tests.support.models import (
    RED,
    bundle_of,
    colour_model,
    picture,
    residual_model,
    write_colours,
)
from tests.support.server import REFERENCE, serving, stored_files


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("data"), per_class=40)


@pytest.fixture
def register(registry, tmp_path):
    def run(*gains):
        paths = [residual_model(tmp_path / f"m{n}.onnx", n, gain) for n, gain in enumerate(gains)]
        registry.add_version(bundle_of("c", paths))

    return run


def test_int8_is_gated_served_exported_on_request_and_deleted(cli, register, data, home, tmp_path):
    register(3, 4)
    result = cli("optimize", "c", "--data", data, "--json").json()
    assert result["images"] == {"tuning": 60, "check": 60}
    drift = result["variant"]["parity"]
    assert (drift["images"], len(result["variant"]["files"])) == (240, 2)
    assert 0 < drift["mean_change"] <= 0.005
    assert "int8 (members: 2 int8 whole) passed" in cli("ensembles", "show", "c@1").out

    exact = cli("predict", "c", data, *REFERENCE, "--json").json()["predictions"]
    with serving(home, engine=("--precision", "int8")) as server:
        reply = server.predict(*(Path(p["filename"]).read_bytes() for p in exact)).json()
        assert "int8" in server.http.get("/ensembles/c/versions/1").json()["variants"]
    assert reply["runtime"]["precision"] == "int8"
    found, wanted = ([p["confidence"] for p in each] for each in (reply["predictions"], exact))
    assert 1e-5 < np.abs(np.subtract(found, wanted)).mean() < 0.005

    cli("export", "c", "-o", tmp_path / "plain")
    assert not (tmp_path / "plain" / "private").exists()
    with pytest.raises(EngineError, match="no int8 variant"):
        Ensemble.load(tmp_path / "plain", precision="int8")
    cli("export", "c", "-o", tmp_path / "whole", "--probes")
    assert list((home / "cache" / "compiled").iterdir())
    cli("ensembles", "delete", "c", "--force")
    assert not [*stored_files(home), *home.glob("probes/*"), *home.glob("cache/compiled/*")]
    cli("import", "again", tmp_path / "whole")
    again = cli("predict", "again", data / "red", "--precision", "int8", "--json").json()
    assert again["runtime"]["precision"] == "int8"


def test_a_variant_that_passed_is_not_served_if_it_goes_wrong_with_other_threads(
    cli, register, registry, data, tmp_path
):
    register(3)
    cli("optimize", "c", "--data", data)
    bundle = registry.resolve(Reference("c")).bundle
    variant, wrong = bundle.variants["int8"], colour_model(tmp_path / "w.onnx", 3, (1, 2, 0))
    faulty = variant.model_copy(update={"files": dict.fromkeys(variant.files, hash_file(wrong))})
    files = {**bundle.files, hash_file(wrong): wrong}
    with pytest.raises(EngineError, match="rejected: on 240 images"):
        Ensemble(
            dataclasses.replace(bundle, files=files, variants={"int8": faulty}),
            EngineOptions(precision="int8"),
        )


def test_another_processor_repeats_the_check(cli, register, registry, data, tmp_path):
    register(3, 4)
    cli("optimize", "c", "--data", data)
    bundle = registry.resolve(Reference("c")).bundle
    variant = bundle.variants["int8"]
    images, answers = load_check(bundle.files[variant.probes])
    save_check(images, answers * 0.97 + 0.01, moved := tmp_path / "moved")
    elsewhere = variant.model_copy(update={"checked_on": "other", "probes": hash_file(moved)})
    files = {**bundle.files, elsewhere.probes: moved}
    with pytest.raises(EngineError, match=r"rejected: on 240 images.* differ by 0\.0[12]"):
        Ensemble(
            dataclasses.replace(bundle, files=files, variants={"int8": elsewhere}),
            EngineOptions(precision="int8"),
        )


def test_a_variant_that_fails_is_recorded_and_never_served(cli, registry, data, home, tmp_path):
    registry.add_version(bundle_of("c", [residual_model(tmp_path / "m.onnx", spike=1e4)]))
    assert "failed its gate" in cli("optimize", "c", "--data", data).out
    assert len(stored_files(home)) == 3  # the member, the detector and the held-out images' list
    assert "failed its gate" in cli("predict", "c", data, "--precision", "int8", fails=True).err


def spoil_ranges(graph, stats):
    stats.update({name: each.scaled(np.float32(1000)) for name, each in stats.items()})


def test_an_earlier_variant_that_fails_on_new_images_is_dropped(
    cli, register, registry, data, monkeypatch
):
    register(3)
    cli("optimize", "c", "--data", data, "--promote")
    monkeypatch.setattr("polyvote.models.gate.MAX_MEAN_CHANGE", 1e-9)
    cli("optimize", "c", "--data", data)
    assert not registry.resolve(Reference("c")).bundle.variants["int8"].files


def test_an_imported_export_gets_probes_and_a_promotion_meanwhile_stands(
    cli, register, registry, data, tmp_path, monkeypatch
):
    register(3)
    cli("optimize", "c", "--data", data, "--no-int8")
    cli("export", "c@2", "-o", tmp_path / "out")
    cli("import", "d", tmp_path / "out")
    cli("optimize", "d", "--data", data, "--no-int8", "--promote")
    assert len(load_probes(registry.resolve(Reference("d")).bundle.probes)) == 100

    def someone_rolls_back(*_):
        registry.move_alias("d", "live", 1)

    monkeypatch.setattr("polyvote.training.optimize.attach_int8", someone_rolls_back)
    assert "d@2 needs no new version" in cli("optimize", "d", "--data", data, "--promote").out
    assert registry.describe("d").aliases == {"live": 1}


def test_a_failure_keeps_the_variant_that_passed_and_damage_falls_back(
    cli, register, registry, data, home, monkeypatch
):
    register(3, 4)
    cli("optimize", "c", "--data", data, "--promote")
    passed = registry.resolve(Reference("c")).bundle.variants
    with monkeypatch.context() as patch:
        patch.setattr("polyvote.training.quantising.variant.equalise", spoil_ranges)
        printed = cli("optimize", "c", "--data", data)
    assert ("failed its gate" in printed.out, "c@2 keeps it" in printed.err) == (True, True)
    assert registry.resolve(Reference("c")).bundle.variants == passed

    bundle, options = registry.resolve(Reference("c")).bundle, EngineOptions()
    fastest = select_plan(bundle, EngineOptions(precision="int8"), home)
    shutil.rmtree(home / "cache" / "plans")
    select_plan(bundle, options, home)
    next(home.glob("cache/plans/*")).write_text(fastest.model_dump_json())
    bundle.files[next(iter(passed["int8"].files.values()))].unlink()
    with Ensemble(bundle, options, home) as ensemble:
        assert ensemble.runtime.precision != "int8"
        assert "of the int8 variant is missing" in ensemble.selection.reason


def test_a_group_that_has_a_test_image_is_left_out_whole(cli, register, data, tmp_path):
    register(3)
    paths = sorted(data.glob("*/*"))
    rows = [f"{p},{p.parent.name},{n % 10},{'' if n else 'test'}" for n, p in enumerate(paths)]
    (table := tmp_path / "t.csv").write_text("\n".join(["path,label,group,split", *rows]))
    result = cli("optimize", "c", "--data", table, "--no-int8", "--json").json()
    assert (result["left_out"], sum(result["images"].values())) == (11, 108)


def test_too_few_images_are_no_pass(cli, register, tmp_path):
    register(3)
    printed = cli("optimize", "c", "--data", write_colours(tmp_path / "few", 8), "--json")
    assert printed.json()["variant"] is None
    assert "needs 20 check images, and there are 12" in printed.err


def test_test_and_training_images_are_never_fitted_to(cli, register, data, tmp_path):
    register(3)
    shutil.copytree(data, tmp_path / "split" / "test")
    write_colours(tmp_path / "split" / "train", 9, seed=1)  # an imported member may know these
    write_colours(tmp_path / "split" / "val", 4, seed=2)
    shutil.copy(data / "red" / "0-0.png", tmp_path / "split" / "val" / "red" / "copy.png")
    result = cli("optimize", "c", "--data", tmp_path / "split", "--json").json()
    assert result["images"] == {"tuning": 6, "check": 6}
    shutil.rmtree(tmp_path / "split" / "val")
    assert "add a val split" in cli("optimize", "c", "--data", tmp_path / "split", fails=True).err


def test_pruning_drops_the_member_that_misleads(cli, registry, data, tmp_path):
    paths = [colour_model(tmp_path / "wrong.onnx", 3, order=(1, 2, 0))]
    paths += [colour_model(tmp_path / f"good{gain}.onnx", gain) for gain in (3, 4)]
    registry.add_version(bundle_of("c", paths))
    flags = "--data", data, "--json", "--no-int8"
    result = cli("optimize", "c", "--max-members", 2, "--default-mode", "adaptive", *flags).json()
    assert [member["name"] for member in result["new_version"]["members"]] == ["good3", "good4"]
    assert (result["sizes"][-1]["added"], result["sizes"][-1]["contribution"] < 0) == (
        "wrong",
        True,
    )
    assert registry.describe("c").aliases == {"live": 1}

    (tmp_path / "red.png").write_bytes(picture(RED))
    reply = cli("predict", "c@2", tmp_path / "red.png", *REFERENCE, "--json").json()
    assert (reply["mode"], reply["predictions"][0]["stopped_early"]) == ("adaptive", True)
    new = write_colours(tmp_path / "new", 10, seed=1)
    assert 1 <= cli("evaluate", "c@2", new, *REFERENCE, "--json").json()["mean_voters"] < 2
    assert "the cheapest takes" in cli("optimize", "c", "--budget-ms", 1e-5, *flags, fails=True).err
    assert cli("optimize", "c@2", "--budget-ms", 1000, *flags).json()["new_version"] is None


def test_neither_an_interruption_nor_a_useless_version_is_promoted(
    cli, register, registry, data, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    register(3)
    monkeypatch.setattr("polyvote.training.optimize.attach_int8", interrupt)
    cli("optimize", "c", "--data", data, "--promote", fails=True)
    registry.add_version(bundle_of("c", [colour_model(tmp_path / "wrong.onnx", 3, (1, 2, 0))]))
    printed = cli("optimize", "c@3", "--data", data, "--promote", "--no-int8", "--json", fails=True)
    assert "c@4 is no better than guessing" in printed.err
    again = cli("optimize", "c@4", "--data", data, "--promote", "--no-int8", fails=True)
    assert "c@4 is no better than guessing" in again.err
    assert registry.describe("c").aliases == {"live": 1}
