import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import polyvote
from polyvote.training.datasets import list_samples
from tests.datasets.builders import prepared, saved_again, texture

CLASSES = {"-1": (170, 90, 90), "<b>é": (90, 170, 90), "dark": (50, 50, 80)}


@pytest.fixture
def network(weights):
    return {"architecture": "test_resnet", "weights": weights("test_resnet")}


@pytest.fixture
def flawed(tmp_path):
    root = tmp_path / "data"
    for number, (label, tint) in enumerate([*CLASSES.items()] * 30):
        (root / label).mkdir(parents=True, exist_ok=True)
        suffix = "png" if label == "-1" else "jpg"
        texture(number, tint).save(root / label / f"{number}.{suffix}")
    green, dark = root / "<b>é", root / "dark"
    texture(500, CLASSES["dark"]).save(green / "wrong.jpg")
    (green / "cropped.jpg").write_bytes(
        saved_again(texture(1, CLASSES["<b>é"]), (0.05, 0, 0, 0.03))
    )
    shutil.copy(dark / "2.jpg", dark / "same.jpg")
    shutil.copy(green / "4.jpg", dark / "conflict.jpg")
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    Image.fromarray(noise).save(dark / "noise.jpg")
    Image.fromarray(np.uint8(np.eye(96)) * 255).save(dark / "5_mask.png")
    shutil.copy(dark / "5.jpg", dark / "5_overlay.jpg")
    (dark / "broken.jpg").write_bytes(b"junk")
    return root


def names(paths):
    return sorted(Path(path).name for path in paths)


def test_each_planted_flaw_is_found_and_the_clean_table_trains(cli, flawed, network, tmp_path):
    table, page = tmp_path / "clean.csv", tmp_path / "audit.html"
    flags = [f"--{name}={value}" for name, value in network.items()]
    found = cli("audit", flawed, *flags, "--json", "-o", table, "--report", page).json()
    assert found["classes"] == {"-1": 30, "<b>é": 32, "dark": 33}
    assert names(found["masks"]) == ["5_mask.png", "5_overlay.jpg"]
    assert names(each["filename"] for each in found["unreadable"]) == ["broken.jpg"]
    assert sorted(map(names, found["near_duplicates"])) == [
        ["1.jpg", "cropped.jpg"],
        ["2.jpg", "same.jpg"],
        ["4.jpg", "conflict.jpg"],
    ]
    assert list(map(names, found["conflicts"])) == [["4.jpg", "conflict.jpg"]]
    suspects = {Path(each["path"]).name: each["suggested"] for each in found["suspects"][:3]}
    assert suspects.items() >= {("wrong.jpg", "dark"), ("conflict.jpg", "<b>é")}
    assert len(found["suspects"]) == 10
    assert names(found["outliers"][:1]) == ["noise.jpg"]
    assert len(found["outliers"]) <= 3
    given_away = {(each["label"], each["given_away_by"]) for each in found["shortcuts"]}
    assert given_away >= {("-1", "format"), ("dark", "brightness")}
    assert not [each for each in given_away if "size" in each]

    assert "<b>é" not in page.read_text().replace("<b>&lt;", "")
    assert str(tmp_path) not in page.read_text()
    assert page.read_text().count("data:image") >= 12
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert not [cell for row in rows for cell in row.values() if cell.startswith("-")]
    assert [row["note"] for row in rows if "wrong" in row["path"]] == ["maybe dark"]
    assert names(s.path for s in list_samples(table).samples if s.group) == ["1.jpg", "cropped.jpg"]
    dataset = prepared(table)
    assert (len(dataset), dataset.labels) == (92, tuple(CLASSES))

    again = polyvote.audit(flawed, **network)
    assert again.model_dump(mode="json") == found
    assert cli("audit", flawed, *flags).out == f"{again}\n"
    assert "must be a new file" in cli("audit", flawed, "-o", table, fails=True).err


def test_one_class_gets_what_can_be_said_of_it(flawed, network):
    found = polyvote.audit(flawed, exclude=["-1", "<b>*"], **network)
    assert (found.classes, found.suspects, len(found.near_duplicates)) == ({"dark": 33}, [], 1)
    assert "at least 2 classes" in found.notes[-1]
