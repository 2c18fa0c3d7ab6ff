"""Python as a way in: the same results as the commands give."""

import inspect

import pytest

import polyvote
from polyvote.registry import Registry
from tests.support.models import RED, colour_bundle, expected, picture, write_colours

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
