"""The manual's commands work, its links lead somewhere, and its reference is current."""

import ast
import contextlib
import functools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import polyvote
from polyvote.common.errors import ImageError, PolyvoteError
from polyvote.training.recipes import Recipe
from tests.support.models import BLUE, RED, picture
from tests.support.server import Server

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# These install something, need Docker, or need the 100 MB models of the `imagenet` example.
SKIPPED = re.compile(r"^(make|docker|pip install) |imagenet")
# Variables and keywords override a recipe, so the examples can be run as they are written.
TINY = {"architecture": "test_resnet", "weights": "none", "size": 16, "members": 1, "epochs": 2}
TINY |= {"int8": False, "cores": 1}
REFERENCE = {"engine": "onnxruntime", "device": "cpu", "precision": "fp32"}  # needs no trial
ADDRESS = "http://127.0.0.1:8000"


class Reader(contextlib.ExitStack):
    """Follows a page from top to bottom, with a terminal, a notebook and an editor."""

    def __init__(self, cli):
        super().__init__()
        self.cli, self.notebook, self.server, self.output = cli, {}, None, ""

    def follow(self, page):
        for language, text in BLOCK.findall(page.read_text("utf-8")):
            if language == "sh":
                for line in text.replace("\\\n", " ").splitlines():
                    if not SKIPPED.search(line):
                        self._run(line)
            elif language == "python":
                exec(compile(self._addressed(text), page.name, "exec"), self.notebook)
            elif language == "toml":  # its first line names the file
                Path(text.splitlines()[0].removeprefix("# ")).write_text(text, "utf-8")

    def _run(self, line):
        if line.startswith("polyvote serve"):
            with (log := Path("server.log")).open("w") as file:
                process = subprocess.Popen(shlex.split(line, comments=True), stderr=file)
            self.enter_context(process)
            self.callback(process.kill)
            self.server = Server(process, log)
            self.enter_context(contextlib.closing(self.server.http))
        elif line.startswith(("polyvote train", "polyvote augment")):
            # In this process, so that PyTorch is imported only once.
            self.cli(*shlex.split(line, comments=True)[1:])
        else:
            command = ["bash", "-eo", "pipefail", "-c", self._addressed(line)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            self.output += done.stdout

    def _addressed(self, text):
        return text.replace(ADDRESS, self.server.url) if ADDRESS in text else text


@pytest.fixture
def reader(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for name, value in (TINY | REFERENCE | {"port": 0}).items():
        monkeypatch.setenv(f"POLYVOTE_{name.upper()}", str(value))
    for name, keywords in {"train": TINY, "evaluate": REFERENCE, "load": REFERENCE}.items():
        monkeypatch.setattr(polyvote, name, functools.partial(getattr(polyvote, name), **keywords))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("CURL_HOME", str(tmp_path))
    Path(".curlrc").write_text('fail\nnoproxy = "*"\n')
    with Reader(cli) as reader:
        yield reader


def test_the_readmes_commands_work(reader):
    for label, colour in {"rust": RED, "healthy": BLUE}.items():
        Path("photos", label).mkdir(parents=True)
        for shade in range(60):
            shaded = tuple(abs(value - shade) for value in colour)
            Path("photos", label, f"{shade}.png").write_bytes(picture(shaded))
    Path("leaf.jpg").write_bytes(picture(RED))
    reader.follow(ROOT / "README.md")
    assert '"filename":"leaf.jpg","label":' in reader.output


def test_the_tutorials_commands_work(reader, registry):
    reader.follow(DOCS / "tutorial.md")
    assert all(Path(name).stat().st_size for name in ("sheet.png", "report.html", "answers.csv"))
    assert reader.server.metric("polyvote_predictions_total") > 0
    assert registry.describe("digits").aliases == {"live": 1}


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", prose(page))):
        if not link.scheme:
            yield (page.parent / link.path).resolve() if link.path else page, link.fragment


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)} -> {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(ROOT / "README.md")}


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(DOCS / "generate.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run `make docs`"


def test_the_reference_has_every_recipe_setting_and_error_code():
    def codes(kind):
        for each in kind.__subclasses__():
            yield from (each.code, *codes(each))

    wanted = {
        "recipes.md": Recipe.model_fields.keys() - {"name", "vary"},
        "errors.md": {*codes(PolyvoteError), *ImageError.CODES} - {PolyvoteError.code},
    }
    for name, words in wanted.items():
        assert words <= set(re.findall(r"`(\w+)`", prose(DOCS / "reference" / name)))


def test_troubleshooting_quotes_real_messages():
    folders = "polyvote", "registry", "training", "app"
    paths = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = re.findall(r"^\| `([^`]+)` \|", prose(DOCS / "troubleshooting.md"), re.MULTILINE)
    parts = [part.strip() for quote in quotes for part in quote.split("…")]
    assert parts
    assert [part for part in parts if part not in strings] == []


def test_the_source_files_that_the_manual_names_exist():
    text = prose(ROOT / "README.md") + prose(DOCS / "development.md")
    paths = re.findall(r"`((?:polyvote|registry|training|app|tests|docs)/[\w/.]*)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
