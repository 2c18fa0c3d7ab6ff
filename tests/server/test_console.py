import base64
import csv
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from polyvote.models.manifest import Bundle, Manifest
from polyvote.registry import Registry
from tests.support.models import BLUE, RED, colour_bundle, colour_model, member_of, picture
from tests.support.server import serving

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = "=<img src=x onerror=alert(1)>"
GREYISH = 128, 115, 100

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    for gains in ((2, 3), (4,)):
        paths = [colour_model(folder / f"g{gain}.onnx", gain, layers=1) for gain in gains]
        members = [member_of(path, (HOSTILE, "green", "blue")) for path in paths]
        files = {member.sha256: path for member, path in zip(members, paths, strict=True)}
        Registry(folder / "home").add_version(Bundle(Manifest.of("colours", members), files))
    with serving(folder / "home") as server:
        yield server


@pytest.fixture
def page(browser, server):
    """On a phone's width. It must ask no other host for anything, and throw no error."""
    page, trouble = browser.new_page(viewport={"width": 360, "height": 740}), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog))
    page.on("request", lambda each: each.url.startswith("http://127.0.0.1") or trouble.append(each))
    page.goto(server.url)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert trouble == []


def test_a_folder_is_classified_sorted_explained_and_downloaded(page, tmp_path):
    files = {"a.png": picture(RED), "b <i>.png": picture(GREYISH), "c.png": b"junk", ".x": b""}
    files |= {f"d{number}.png": picture(BLUE) for number in range(8)}
    (folder := tmp_path / "photos").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a folder").press("Enter")
    chooser.value.set_files(folder)
    expect(page.locator("#summary")).to_contain_text(
        "11 images · 1 to review · 1 could not be read"
    )
    first = page.locator(".result").first
    expect(first.get_by_role("heading")).to_have_text(HOSTILE)
    expect(first.locator("tbody tr")).to_have_text(["g2100%", "g3100%"])
    assert first.locator("img").evaluate("image => image.naturalWidth") == 16

    page.get_by_label("Sort").select_option("uncertainty")
    expect(first).to_contain_text("not an image")
    expect(page.locator(".result").nth(1)).to_contain_text("photos/b <i>.png")
    page.get_by_label("Show where it looked").press("Space")
    expect(page.locator(".result canvas")).to_have_count(10)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").press("Enter")
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert (len(rows), rows[1]["label"], rows[1]["needs_review"]) == (11, f"'{HOSTILE}", "yes")
    assert (rows[1]["ensemble"][-2:], rows[1]["precision"]) == ("@1", "fp32")
    assert (rows[0]["filename"], rows[0]["ensemble"][:8]) == ("photos/c.png", "colours@")


def test_a_long_csv_is_put_together_from_its_parts(page):
    expect(page.get_by_role("button", name="Choose images")).to_be_visible()
    script = """async () => {
        const { downloadCsv } = await import("./console/files.js");
        const result = { error: { code: "empty", message: "no bytes" } };
        const images = Array.from({ length: 250 }, (_, n) => ({ name: `${n}`, result }));
        await downloadCsv("colours@1", images);
    }"""
    with page.expect_download() as download:
        page.evaluate(script)
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [row["filename"] for row in rows] == [str(number) for number in range(250)]


def test_dropped_files_that_are_all_bad_each_say_why(page):
    expect(page.get_by_role("button", name="Choose images")).to_be_visible()
    script = """contents => {
        const dataTransfer = new DataTransfer();
        contents.forEach((text, index) => dataTransfer.items.add(
            new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], `${index}.png`)));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(script, [base64.b64encode(each).decode() for each in (b"", picture(RED)[:60])])
    expect(page.locator(".result .tag")).to_have_text(["empty", "truncated"])


def test_versions_are_compared_promoted_and_rolled_back_by_keyboard(page, server):
    page.get_by_role("link", name="Ensembles").press("Enter")
    expect(page.get_by_label("Compare colours@1")).to_be_visible()  # `press` does not wait for it
    for version in (1, 2):
        page.get_by_label(f"Compare colours@{version}").press("Space")
    expect(page.locator("#comparison .differs")).to_have_text(["Members2 members1 member"])
    page.get_by_role("button", name="Promote colours@2").press("Enter")
    for key, reason in (("wrong", "This needs the admin"), ("secret", "That is not the admin")):
        expect(page.get_by_role("dialog")).to_contain_text(reason)
        page.keyboard.type(f"{key}\n")
    expect(page.locator("#moved")).to_have_text("colours@2 is now live.")
    assert server.predict(picture(RED)).json()["version"] == 2
    page.get_by_role("button", name="Roll back colours").press("Enter")
    expect(page.locator("#moved")).to_have_text("colours@1 is now live.")
    server.admin("PUT", "/ensembles/colours/aliases/live", json={"version": 2})
    page.get_by_role("button", name="Promote colours@2").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is version 2, not version 1")
    page.get_by_role("button", name="Roll back colours").press("Enter")
    expect(page.locator("#moved")).to_have_text("colours@1 is now live.")


def test_an_empty_registry_and_a_lost_server_are_explained(page, home):
    with serving(home, "--api-key", "key") as empty:
        page.goto(empty.url)
        expect(page.get_by_role("dialog")).to_contain_text("This needs the API key")
        page.keyboard.type("key\n")
        expect(page.get_by_text("polyvote train")).to_be_visible()
    page.get_by_role("button", name="Look again").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_double_click_or_a_click_during_a_load_makes_no_second_move(page, home, tmp_path):
    for gain in (1, 2, 3):
        Registry(home).add_version(colour_bundle(tmp_path, gains=[gain]), promote=True)
    with serving(home) as server:
        page.goto(f"{server.url}/#ensembles")
        page.evaluate("sessionStorage.setItem('key', 'secret')")
        back = page.get_by_role("button", name="Roll back colours")
        back.click()
        expect(page.locator("#moved")).to_have_text("colours@2 is now live.")
        back.dispatch_event("click", {"detail": 2})

        held = []
        page.route("**/aliases/live", lambda route: held.append(route))
        for version in (3, 1):
            page.get_by_role("button", name=f"Promote colours@{version}").click()
        expect(page.get_by_role("alert")).to_contain_text("still loading")
        [request] = held
        request.continue_()
        expect(page.locator("#moved")).to_have_text("colours@3 is now live.")
        history = server.http.get("/ensembles/colours").json()["history"]
    assert len(history) == 5
