"""`evaluate` and `optimize` never rest a figure on what a version has used."""

import dataclasses
import shutil

from polyvote.common.records import Reference
from tests.datasets.builders import saved_again, texture
from tests.support.models import picture
from tests.support.server import REFERENCE
from tests.training.conftest import TINTS, TINY, write_tinted


def write_table(path, folder, group):
    files = sorted(folder.glob("*/*"))
    rows = [f"{file},{file.parent.name},{group(number)}" for number, file in enumerate(files)]
    path.write_text("\n".join(["path,label,group", *rows]))
    return path


def test_nothing_that_was_learned_or_fitted_is_scored_nor_its_patients(
    train, cli, registry, data, home, tmp_path
):
    def evaluate(name, images):
        found = cli("evaluate", name, images, "--json", *REFERENCE).json()
        return found["images"], found["left_out_by_reason"]

    train(table := write_table(tmp_path / "t.csv", data, lambda n: f"Patient{n % 20}"), epochs=8)
    assert evaluate("tints", table) == (0, {"learned": 48, "fitted": 12})
    # New images only, half of them of the same patients.
    new = write_tinted(tmp_path / "new", 10, seed=1)
    later = write_table(tmp_path / "u.csv", new, lambda n: f"patient{n % 10 + 15}")
    assert evaluate("tints", later) == (15, {"same_group": 15})

    assert not [f for f in home.glob("store/*") if b"patient1" in f.read_bytes()]  # it is shared
    cli("export", "tints", "-o", tmp_path / "out")
    assert not [f for f in (tmp_path / "out").rglob("*.*") if b"patient1" in f.read_bytes()]
    assert not (tmp_path / "out" / "private").exists()
    cli("import", "copy", tmp_path / "out")
    shutil.copytree(new, data, dirs_exist_ok=True)
    renamed = write_table(tmp_path / "v.csv", data, lambda n: "ab"[n % 30 > 24])
    assert evaluate("copy", renamed) == (15, {"learned": 48, "fitted": 12, "same_group": 15})

    # A version from before the lists were kept still has its name's splits.
    bundle = registry.resolve(Reference("tints")).bundle
    old = bundle.manifest.model_copy(update={"fitted_from": None, "groups": None})
    registry.add_version(dataclasses.replace(bundle, manifest=old))
    assert evaluate("tints@2", data) == (30, {"learned": 48, "fitted": 12})

    cli("optimize", "tints", "--data", data, "--no-int8")
    assert evaluate("tints@3", data) == (0, {"learned": 48, "fitted": 42})
    for name in ("tints", "copy"):
        cli("ensembles", "delete", name, "--force")
    assert not [*home.glob("store/*"), *home.glob("probes/*")]


def test_a_folder_that_needed_skip_bad_can_be_evaluated_and_optimized(train, cli, data, tmp_path):
    extra = write_tinted(tmp_path / "extra", 2, seed=1)
    shutil.copytree(extra / "2", data / "rare")
    for label in ("10", "2"):
        shutil.copy(extra / "10" / "1-0.png", data / label / "twin.png")
    (data / "2" / "broken.png").write_bytes(b"no image")
    train(data, "--skip-bad", epochs=8)
    found = cli("evaluate", "tints", data, "--json", *REFERENCE).json()
    assert (found["accuracy"], len(found["failures"])) == (None, 1)
    assert found["left_out_by_reason"] == {"learned": 48, "fitted": 12, "skipped": 4}
    assert "The check split, when it was made" in cli("evaluate", "tints", data, *REFERENCE).out
    refitted = cli("optimize", "tints", "--data", data, "--no-int8", "--json").json()
    assert refitted["images"] == {"tuning": 6, "check": 6}
    (late := data / "2" / "late.png").write_bytes(b"no image either")
    assert "could be read" in cli("evaluate", "tints", data, *REFERENCE, fails=True).err
    late.unlink()
    (data / "rare").rename(data / "other")
    assert "['other']" in cli("evaluate", "tints", data, *REFERENCE, fails=True).err


def test_a_comparison_leaves_out_what_either_version_has_used(train, cli, data, tmp_path):
    train(data, epochs=8)
    write_tinted(data, 5, seed=1)
    train(data, epochs=8)
    command = "evaluate", "tints@1", data, "--against", "tints@2", "--json", *REFERENCE
    write_tinted(data, 2, seed=2)
    found = cli(*command).json()
    assert (found["images"], found["against"]["images"]) == (6, 6)
    assert found["left_out_by_reason"] == {"learned": 48, "fitted": 12, "other_version": 15}
    cli("export", "tints", "-o", tmp_path / "out")
    [card] = (tmp_path / "out").glob("*.md")
    assert "| Class | Images | Recall | Specificity | Precision | AUC |" in card.read_text()
    [file.unlink() for file in data.glob("*/2-*")]
    assert "cannot compare tints@2" in cli(*command, fails=True).err


def test_a_training_patients_folder_is_known_even_among_few(train, cli, data, tmp_path):
    def into_folders(root, name):
        for number, file in enumerate(sorted(root.glob("*/*"))):
            (folder := file.parent / name(number)).mkdir(exist_ok=True)
            file.rename(folder / file.name)
        return root

    train(into_folders(data, lambda n: f"patient{n % 10}"), epochs=8)
    new = into_folders(write_tinted(tmp_path / "new", 4, seed=1), lambda n: f"Patient{9 + n % 2}")
    found = cli("evaluate", "tints", new, "--json", *REFERENCE).json()
    assert (found["images"], found["left_out_by_reason"]) == (6, {"same_group": 6})


def test_near_copies_of_its_images_are_left_out_and_strangers_are_told(cli, tmp_path):
    for number, (label, tint) in enumerate([*TINTS.items()] * 25):
        for folder, shift, cut in (("data", 0, 0), ("new", 70, 0.04)):
            (tmp_path / folder / label).mkdir(parents=True, exist_ok=True)
            content = saved_again(texture(number + shift, tint), (cut,) * 4)
            (tmp_path / folder / label / f"{number}.jpg").write_bytes(content)
    flags = *TINY, "--size", 48, "--members", 1, "--epochs", 4, "--no-int8"
    cli("train", tmp_path / "data", "--name", "t", *flags)
    found = cli("evaluate", "t", tmp_path / "new", "--json", *REFERENCE).json()
    assert (found["images"], found["left_out_by_reason"]) == (70, {"near_duplicate": 5})
    assert found["unfamiliar"] <= 3
    (tmp_path / "white.png").write_bytes(picture((255, 255, 255)))
    [answer] = cli("predict", "t", tmp_path / "white.png", "--json", *REFERENCE).json()[
        "predictions"
    ]
    assert (answer["unfamiliar"], answer["needs_review"]) == (True, True)
