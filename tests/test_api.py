"""Python as a way in: the same results as the commands give."""

import inspect

import pytest

import polyvote
from polyvote.registry import Registry
from tests.support.models import (
    RED,
    bundle_of,
    colour_bundle,
    colour_model,
    expected,
    picture,
    write_colours,
)
from tests.support.server import ADMIN, serving

REFERENCE = {"engine": "onnxruntime", "device": "cpu", "precision": "fp32"}


def test_load_takes_a_version_from_the_home_that_is_named(tmp_path):
    registry = Registry(tmp_path / "elsewhere")
    for gain in (1.0, 3.0):
        registry.add_version(colour_bundle(tmp_path, gains=[gain]))
    for name, gain in (("colours", 1), ("colours@2", 3)):
        with polyvote.load(name, home=registry.home, **REFERENCE) as ensemble:
            [answer] = ensemble.predict(picture(RED))
        assert answer.probabilities == pytest.approx(expected(RED, [gain]), abs=1e-5)
    with pytest.raises(polyvote.PolyvoteError, match="no ensemble named colours"):
        polyvote.load("colours")


def test_evaluate_gives_what_the_command_prints(cli, registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    data, report = write_colours(tmp_path / "data", 10), tmp_path / "report.html"
    result = polyvote.evaluate("colours", str(data), fusion="irv", report=report, **REFERENCE)
    flags = "--fusion", "irv", *(f"--{name}={value}" for name, value in REFERENCE.items())
    assert (
        result.model_dump(mode="json") == cli("evaluate", "colours", data, *flags, "--json").json()
    )
    assert cli("evaluate", "colours", data, *flags).out == f"{result!r}\n"
    for shown in (repr(result), result._repr_html_(), report.read_text()):
        assert f"{result.accuracy:.1%}" in shown


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"top_k": 1}, TypeError, "unexpected keyword argument 'top_k'"),
        ({"device": "gpu"}, polyvote.PolyvoteError, "'auto', 'cpu' or 'cuda'"),
        ({"cores": 0}, polyvote.PolyvoteError, "at least 1"),
        ({"coverage": 95}, polyvote.PolyvoteError, "between 0 and 1"),
    ],
)
def test_keywords_are_checked_as_flags_are(keywords, error, cause):
    assert {"coverage", "device", "home"} <= inspect.signature(polyvote.evaluate).parameters.keys()
    with pytest.raises(error, match=cause):
        polyvote.evaluate("colours", "data", **keywords)


def test_two_versions_are_compared_image_by_image(cli, registry, tmp_path):
    registry.add_version(colour_bundle(tmp_path))
    swapped = colour_model(tmp_path / "swapped.onnx", order=(1, 0, 2))
    registry.add_version(bundle_of("colours", [swapped]))
    data, report = write_colours(tmp_path / "data", 12), tmp_path / "report.html"
    options = {"exclude": "0-1?.png", **REFERENCE}
    ours = polyvote.evaluate("colours@2", data, against="colours", report=report, **options)
    alone, against = polyvote.evaluate("colours", data, **options), ours.against
    assert (ours.images, against.classes) == (30, alone.classes)
    assert against.difference == pytest.approx(ours.accuracy - alone.accuracy)
    assert len(against.changed) == 30 - ours.classes["blue"].predicted
    assert against.lost == sum(each.other_answer == each.label for each in against.changed) > 12
    assert report.read_text().count("ROC curves") == 2
    flags = "--exclude", "0-10.*", "--exclude", "0-11.*", "--engine", "onnxruntime"
    printed = cli("evaluate", "colours@2", data, "--against", "colours", *flags).out
    assert "on 30 images" in printed
    assert "colours@2 is clearly worse" in printed
    assert "clearly worse" in cli("ensembles", "promote", "colours@2", fails=True).err
    with serving(registry.home) as server:
        for force, status in ((False, 409), (True, 200)):
            body = {"version": 2, "force": force}
            moved = server.http.put("/ensembles/colours/aliases/live", json=body, headers=ADMIN)
            assert moved.status_code == status
    assert "colours@1 is clearly better" in cli("ensembles", "promote", "colours@1").err
    cli("ensembles", "promote", "colours@2", "--force")
    cli("ensembles", "rollback", "colours")
    cli("ensembles", "delete", "colours@2")
    same = polyvote.evaluate("colours", data, against="colours@1", **options).against
    assert (same.p_value, same.changed) == (1, ())
