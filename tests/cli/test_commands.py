import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import BLUE, GREEN, RED, colour_bundle, colour_model, expected, picture
from tests.support.server import REFERENCE


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.fixture
def colours(registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    return "colours"


def test_import_predict_export_and_import_again(cli, tmp_path):
    models = [colour_model(tmp_path / folder / "model.onnx", g) for g, folder in enumerate("ab", 1)]
    assert "which is live" in cli("import", "c", *models, "--labels", "red,green,blue").out
    cli("export", "c", "-o", tmp_path / "out")
    exported = sorted(p.name for p in (tmp_path / "out").rglob("*") if p.is_file())
    assert exported == ["README.md", "manifest.json", "model-2.onnx", "model.onnx"]
    assert "polyvote ensembles promote c@2" in cli("import", "c", tmp_path / "out").out

    reply = cli("predict", "c@2", write(tmp_path / "a.png", picture(RED)), "--json").json()
    assert (reply["ensemble"], reply["version"]) == ("c", 2)
    assert reply["predictions"][0]["probabilities"] == pytest.approx(
        expected(RED, (1, 2)), abs=0.01
    )


def test_import_takes_another_normalisation(cli, tmp_path):
    flags = "--labels", 'red,"green, pale",blue', "--mean", "1,0,0", "--std", "1,1,1"
    cli("import", "c", colour_model(tmp_path / "a.onnx"), *flags)
    image = write(tmp_path / "a.png", picture((250, 100, 0)))
    assert cli("predict", "c", image, *REFERENCE).out.split("\t")[1] == "green, pale"


def test_export_overwrites_nothing(cli, colours, tmp_path):
    precious = write(tmp_path / "out" / "manifest.json", b"mine")
    assert "already holds files" in cli("export", colours, "-o", precious.parent, fails=True).err
    assert precious.read_bytes() == b"mine"


def test_promote_rollback_show_list_and_delete(cli, colours, registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path, gains=[3]))
    for promotion in (["colours@2"], ["colours", 2], ["colours"]):
        assert cli("ensembles", "promote", *promotion, "--json").json()["version"] == 2
        assert cli("ensembles", "show", colours, "--json").json()["version"] == 2
        assert "version 1" in cli("ensembles", "rollback", colours).out
    assert "live went back to version 1" in cli("ensembles", "show", colours).out
    assert cli("ensembles", "list").out.splitlines()[1].split()[:4] == [
        "colours@1",
        "live",
        "2",
        "3",
    ]
    assert "in use" in cli("ensembles", "delete", colours, fails=True).err
    cli("ensembles", "delete", "colours@2")
    cli("ensembles", "delete", colours, "--force")
    assert cli("ensembles", "list", "--json").json() == {"ensembles": []}


def test_a_damaged_version_is_not_promoted(cli, colours, registry, home, tmp_path):
    [member] = registry.add_version(colour_bundle(tmp_path, gains=[3])).members
    (home / "store" / member.sha256).unlink()
    assert "member g3 is missing" in cli("ensembles", "promote", "colours@2", fails=True).err
    assert registry.describe(colours).aliases == {"live": 1}


def test_predict_walks_folders_and_reports_bad_files(cli, colours, tmp_path):
    files = {"a.png": picture(RED), "b/c.PNG": picture(BLUE), "b/d.jpg": b"", "._a.png": b"x"}
    for name, data in files.items():
        write(tmp_path / "in" / name, data)
    printed = cli("predict", colours, tmp_path / "in", *REFERENCE)
    assert [line.split("\t")[1] for line in printed.out.splitlines()] == [
        "red",
        "blue",
        "error: empty",
    ]
    assert "1 of 3 files" in printed.err
    cli("predict", colours, tmp_path / "in" / "b" / "d.jpg", *REFERENCE, fails=True)


def test_predict_takes_the_options_of_a_request(cli, colours, tmp_path):
    command = "predict", colours, write(tmp_path / "a.png", picture(RED)), *REFERENCE
    [result] = cli(*command, "--json", "--top-k", 1, "--explain").json()["predictions"]
    assert (list(result["probabilities"]), len(result["explanation"]["members"])) == (["red"], 2)
    [row] = csv.DictReader(io.StringIO(cli(*command, "--csv", "--top-k", 1).out))
    assert float(row["p(blue)"]) > 0
    assert "LOW < HIGH" in cli(*command, "--intensity-range", "9,1", fails=True).err
    assert "two numbers" in cli(*command, "--intensity-range", "9", fails=True).err


def test_file_names_stay_text(cli, colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", "@x;=2.png", "\x1b[2J.png", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        write(tmp_path / name, picture(RED))
    rows = list(
        csv.DictReader(io.StringIO(cli("predict", colours, *names, "--csv", *REFERENCE).out))
    )
    assert [row["filename"] for row in rows[:2]] == ["'=1+1.png", "'@x;=2.png"]
    assert float(rows[0]["p(red)"]) == pytest.approx(expected(RED, (1, 2))["red"], abs=1e-5)
    assert "\x1b" not in cli("predict", colours, *names, *REFERENCE).out
    reply = cli("predict", colours, *names, "--json", *REFERENCE).json()
    assert reply["predictions"][3]["filename"] == "caf\ufffd.png"


def test_evaluate_matches_labels_by_name(cli, colours, tmp_path):
    # The folders sort in another order than the model's outputs, and one class is absent.
    files = {"blue/1": BLUE, "blue/2": (0, 0, 200), "Red/1": RED, "Red/2": GREEN}
    for name, colour in files.items():
        write(tmp_path / "data" / f"{name}.png", picture(colour))
    write(tmp_path / "data" / "blue" / "3.png", b"")
    result = cli("evaluate", colours, tmp_path / "data", "--json", *REFERENCE).json()
    assert (result["images"], result["accuracy"], len(result["failures"])) == (4, 0.75, 1)
    assert [member["accuracy"] for member in result["members"]] == [0.75, 0.75]

    write(tmp_path / "data" / "grey" / "1.png", picture((9, 9, 9)))
    assert "['grey']" in cli("evaluate", colours, tmp_path / "data", *REFERENCE, fails=True).err


def test_doctor_runs_each_engine(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = {(f["engine"], f["device"]): f for f in cli("doctor", "--json").json()["engines"]}
    assert "fp32" in found["onnxruntime", "cpu"]["precisions"]
    assert "fp32" in found["openvino", "cpu"]["precisions"]
    assert "CUDA" in found["onnxruntime", "cuda"]["problem"]


def test_a_variable_does_what_its_flag_does_and_the_flag_wins(cli, colours, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYVOTE_FUSION", "majority")
    command = "predict", colours, write(tmp_path / "a.png", picture(RED)), "--json", *REFERENCE
    assert cli(*command).json()["fusion"] == "majority"
    assert cli(*command, "--fusion", "mean").json()["fusion"] == "mean"


@pytest.mark.parametrize(
    ("imports", "absent"),
    [
        ("polyvote.app.cli", {"numpy", "pydantic", "sqlalchemy", "fastapi"}),
        (
            "polyvote.app.server.run, polyvote.evaluation.results, polyvote.training.datasets",
            {"torch", "alembic", "openvino"},
        ),
    ],
)
def test_nothing_heavy_is_imported_before_it_is_needed(imports, absent):
    code = f"import json, sys, {imports}; print(json.dumps(list(sys.modules)))"
    assert not absent & set(json.loads(subprocess.check_output([sys.executable, "-c", code])))


def test_the_libraries_telemetry_is_off_before_they_can_load():
    code = "import json, os, polyvote; print(json.dumps(dict(os.environ)))"
    clean = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    found = json.loads(subprocess.check_output([sys.executable, "-c", code], env=clean))
    names = "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"
    assert [found[name] for name in names] == ["1"] * 3


def test_rank_lists_the_closest_calls_first(cli, colours, tmp_path):
    # `spread` is the least confident, but `torn` has the smallest lead.
    shades = {"clear": RED, "spread": (140, 116, 104), "torn": (200, 190, 0)}
    for name, colour in shades.items():
        write(tmp_path / "photos" / f"{name}.png", picture(colour))
    write(tmp_path / "photos" / "broken.png", b"")
    command = "predict", colours, tmp_path / "photos", "--rank", "--json", *REFERENCE
    torn, spread, *_ = ranked = cli(*command).json()["predictions"]
    assert [Path(each["filename"]).stem for each in ranked] == ["torn", "spread", "clear", "broken"]
    assert spread["confidence"] < torn["confidence"]
    assert "--top-k 2" in cli(*command, "--top-k", 1, fails=True).err
