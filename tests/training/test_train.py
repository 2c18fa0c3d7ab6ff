import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
import tifffile
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from polyvote import Ensemble, read_image
from polyvote.common.records import Reference
from polyvote.training import trainer
from polyvote.training.export import to_onnx
from tests.support.models import picture
from tests.support.server import POLYVOTE, REFERENCE, serving, wait_for
from tests.training.conftest import TINY, write_tinted

AS_IMAGEJ = {"imagej": True, "metadata": {"axes": "ZCYX"}}


def hashes(manifest):
    return [member["sha256"] for member in manifest["members"]]


def test_a_folder_of_images_becomes_a_served_ensemble(train, cli, data, home, tmp_path):
    manifest = train(data, members=2, epochs=6).json()
    assert (manifest["labels"], manifest["live"]) == (["10", "2", "é"], True)
    assert manifest["training"]["images"] == {"train": 48, "tuning": 6, "check": 6, "test": 0}
    assert manifest["metrics"]["check"]["accuracy"] == 1
    assert len(set(hashes(manifest))) == 2

    new = write_tinted(tmp_path / "new", per_class=4, seed=1)
    assert cli("evaluate", "tints", new, "--json").json()["accuracy"] == 1
    files = sorted(new.glob("*/*"))
    with serving(home) as server:
        answers = server.predict(*(file.read_bytes() for file in files)).json()["predictions"]
    assert [answer["label"] for answer in answers] == [file.parent.name for file in files]


def test_an_export_runs_anywhere_and_carries_no_images(train, cli, data, tmp_path):
    trained, out = train(data).json(), tmp_path / "out"
    cli("export", "tints", "-o", out)
    assert {path.suffix for path in out.rglob("*") if path.is_file()} == {
        ".json",
        ".md",
        ".onnx",
        ".npy",
        ".txt",
    }
    assert str(tmp_path) not in (out / "manifest.json").read_text()
    session = onnxruntime.InferenceSession(out / "members" / "m1.onnx")
    assert session.run(None, {"image": np.zeros((5, 3, 32, 32), np.float32)})[0].shape == (5, 3)

    whole = cli("import", "whole", out, "--json").json()
    assert (whole["members"], whole["metrics"]) == (trained["members"], trained["metrics"])
    assert cli("import", "other", out, "--fusion", "majority", "--json").json()["metrics"] == {}
    bare = cli("import", "bare", out / "members" / "m1.onnx", "--json").json()
    assert (bare["labels"], bare["metrics"]) == (trained["labels"], {})
    wrong = cli("import", "bare", out / "members" / "m1.onnx", "--labels", "a,b,c", fails=True)
    assert "not the ones given" in wrong.err


def test_evaluate_leaves_out_what_was_learned_even_if_saved_again(train, cli, data):
    train(data)
    write_tinted(data, per_class=2, seed=1)
    result = cli("evaluate", "tints", data, "--json", *REFERENCE).json()
    assert (result["images"], result["left_out"]) == (6, 60)
    for path in list(data.glob("*/*.png")):
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
        path.unlink()
    assert cli("evaluate", "tints", data, "--json", *REFERENCE).json()["left_out"] == 60


def test_a_given_test_split_is_reported_as_evaluate_reports_it(train, cli, tmp_path):
    write_tinted(tmp_path / "data" / "train")
    test = write_tinted(tmp_path / "data" / "test", per_class=3, seed=1)
    reported = train(tmp_path / "data", "--recipe", "re").json()["metrics"]["test"]
    measured = cli("evaluate", "tints", test, "--json", *REFERENCE).json()
    assert (reported["images"], reported["accuracy"]) == (9, measured["accuracy"])
    assert reported["log_loss"] == pytest.approx(measured["log_loss"], rel=1e-3)


def test_a_seed_repeats_a_run_wherever_the_files_lie(train, data, tmp_path):
    first = train(data).json()
    moved = shutil.copytree(data, tmp_path / "moved")
    for path in list(moved.glob("*/*")):
        path.rename(path.with_name(path.stem[::-1] + ".png"))
    again, other = train(moved).json(), train(data, "--seed", 1).json()
    assert hashes(again) == hashes(first) != hashes(other)
    assert again["training"]["data_fingerprint"] == first["training"]["data_fingerprint"]
    assert (again["version"], again["live"]) == (2, False)


def test_splits_stay_when_the_data_set_grows(train, data, registry):
    train(data)
    before = registry.placements("tints")
    train(write_tinted(data, per_class=30, seed=1))
    after = registry.placements("tints")
    assert (len(before), len(after)) == (60, 150)
    assert before.items() <= after.items()


def test_a_killed_run_resumes_with_its_finished_members(train, data, home, registry):
    flags = [*TINY, "--members", 3, "--epochs", 4]
    with subprocess.Popen([*POLYVOTE, "train", data, "--name", "tints", *map(str, flags)]) as run:
        finished, *_ = wait_for(lambda: list(home.glob("runs/*/*.json")), timeout_s=180)
        run.kill()
    description = finished.read_text()
    assert registry.names() == []
    resumed = train(data, members=3, epochs=4)
    assert "Resuming: m1" in resumed.err
    assert "Member m1 is trained" not in resumed.err
    assert hashes(resumed.json())[0] in description
    assert not finished.parent.exists()


def test_an_export_that_disagrees_with_pytorch_is_not_registered(cli, data, registry, monkeypatch):
    export = trainer.export_onnx

    def faulty_export(network, *arguments):
        bias = network.get_classifier().bias.data
        bias[0] += 0.1
        export(network, *arguments)
        bias[0] -= 0.1

    monkeypatch.setattr(trainer, "export_onnx", faulty_export)
    failed = cli("train", data, "--name", "x", *TINY, "--epochs", 1, fails=True)
    assert "disagrees with PyTorch" in failed.err
    assert registry.names() == []


def test_local_weights_are_the_starting_point(cli, data, registry, tmp_path):
    start = timm.create_model("test_resnet").state_dict()
    start["conv1.0.weight"].zero_()  # a blind network, which so low a learning rate leaves so
    save_file(start, tmp_path / "start.safetensors")
    flags = "--weights", tmp_path / "start.safetensors", "--learning-rate", 1e-30
    command = "train", data, "--name", "tints", *TINY, "--members", 1, "--epochs", 1, "--json"
    guessing = cli(*command, *flags, fails=True).json()
    assert guessing["training"]["settings"]["weights"] == "start.safetensors"
    bundle = registry.resolve(Reference("tints", 1)).bundle
    session = onnxruntime.InferenceSession(bundle.files[bundle.manifest.members[0].sha256])
    [logits] = session.run(None, {"image": torch.randn(2, 3, 32, 32).numpy()})
    assert logits[0] == pytest.approx(logits[1], abs=1e-6)


def test_stacks_of_dim_and_bright_cells_stay_apart(train, cli, tmp_path):
    random = np.random.default_rng(0)
    for label, level in {"dim": 300, "bright": 2500}.items():
        for number in range(24):
            stack = random.integers(level, size=(3, 2, 32, 32), dtype=np.uint16)
            path = tmp_path / ("cells" if number < 20 else "new") / label / f"{number}.tif"
            path.parent.mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(path, stack, **AS_IMAGEJ)
    refused = cli("train", tmp_path / "cells", "--name", "cells", *TINY, fails=True)
    assert "--channels" in refused.err or "--stack" in refused.err

    train(tmp_path / "cells", "--channels", 1, "--stack", "max", name="cells", epochs=6)
    assert cli("evaluate", "cells", tmp_path / "new", "--json", *REFERENCE).json()["accuracy"] == 1
    (copy := tmp_path / "copy.png").write_bytes(picture((200, 200, 200)))
    tifffile.imwrite(tmp_path / "same.tif", stack.astype("f"), **AS_IMAGEJ)
    tifffile.imwrite(tmp_path / "rescaled.tif", (stack / 4095).astype("f"), **AS_IMAGEJ)
    cli("export", "cells", "-o", tmp_path / "out")
    images = tmp_path / "same.tif", tmp_path / "rescaled.tif", copy, read_image(copy.read_bytes())
    with Ensemble.load(tmp_path / "out") as ensemble:
        same, *others = ensemble.predict(images)
    assert same.label == "bright"
    assert [other.error.code for other in others] == ["intensity_mismatch"] * 3


def test_folds_are_not_taken_for_classes(cli, tmp_path):
    for fold in (1, 2):
        write_tinted(tmp_path / "data" / f"fold{fold}", per_class=3, seed=fold)
    assert (
        "look like folds" in cli("train", tmp_path / "data", "--name", "x", *TINY, fails=True).err
    )


def test_bad_files_stop_training_unless_skipped(train, cli, data):
    (data / "2" / "broken.jpg").write_bytes(b"")
    refused = cli("train", data, "--name", "tints", *TINY, fails=True)
    assert "broken.jpg" in refused.err
    assert "--skip-bad" in refused.err
    assert train(data, "--skip-bad").json()["training"]["images"]["train"] == 48


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--recipe", "best"], "choose from default, "),
        (["--members", 0], "members"),
        (["--architecture", "resnet49"], "no architecture"),
        (["--weights", __file__], "pickles"),
        (["--channels", "red"], "channels"),
        (["--name", "a/b"], "not a valid name"),
        (["--learning-rate", 1e30, "--epochs", 1], "diverged"),
    ],
)
def test_bad_settings_are_explained(cli, data, registry, flags, complaint):
    assert complaint in cli("train", data, "--name", "x", *TINY, *flags, fails=True).err
    assert registry.names() == []


def test_members_that_share_a_conversion_keep_their_own_weights_and_name_no_folder():
    x = torch.randn(3, 3, 32, 32)
    for seed in range(2):
        torch.manual_seed(seed)
        network = timm.create_model("test_resnet", num_classes=3)
        network(x + seed)  # moves the batch-norm statistics
        content = to_onnx(network, x).SerializeToString()
        [found] = onnxruntime.InferenceSession(content).run(None, {"image": x[:1].numpy()})
        assert found == pytest.approx(network.eval()(x[:1]).detach().numpy(), abs=1e-5)
        assert b"site-packages" not in content
