import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from polyvote.registry import Registry
from tests.server.console.pages import WIDTH, add_version, cut_off
from tests.support.models import colour_bundle
from tests.support.server import serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FLAGS = "--feedback-token", "colleague", "--review-queue", 5, "--shadow-share", 1

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Its default is not the first by name. A test that changes something uses its own `name`."""
    folder = tmp_path_factory.mktemp("console")
    registry = Registry(folder / "home")
    registry.add_version(colour_bundle(folder, "apples"))
    add_version(registry, folder, "colours", gains=(2, 3))
    with serving(registry.home, "--ensemble", "colours", "--max-body-mb", 1, *FLAGS) as running:
        running.registry = registry
        yield running


@pytest.fixture
def name(server, tmp_path):
    """An ensemble with three versions, of which the first is live."""
    name = re.sub(r"\W|_", "", tmp_path.name)
    for gain in (1, 2, 3):
        server.registry.add_version(colour_bundle(tmp_path, name, [gain]))
    yield name
    server.registry.delete(name, force=True)


@pytest.fixture(scope="package")
def context(browser):
    return browser.new_context(viewport={"width": WIDTH, "height": 740})


@pytest.fixture
def page(context):
    """On a phone's width. It must ask no other host for anything, cut nothing off, nor throw."""
    page, trouble = context.new_page(), []
    local = "http://127.0.0.1", "blob:", "file:"
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda each: each.url.startswith(local) or trouble.append(each))
    yield page
    trouble += cut_off(page)
    page.close()
    assert trouble == []
