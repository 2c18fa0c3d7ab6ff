import base64
import csv

from playwright.sync_api import expect

from tests.server.console.pages import (
    GREYISH,
    HOSTILE,
    LONG,
    add_version,
    button,
    choose,
    download,
    patch,
    record,
    refuse,
    visit,
)
from tests.support.models import BLUE, GREEN, RED, picture
from tests.support.server import serving

PREDICT = "**/predict?*"


def test_a_folder_is_classified_sorted_and_downloaded(page, server, tmp_path):
    files = {"a.png": picture(BLUE), "b <i>.png": picture(GREYISH), "c.png": b"junk", ".x": b""}
    files |= {f"d{number}.png": picture(GREEN) for number in range(8)}
    (folder := tmp_path / "photos").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    visit(page, server)
    expect(page.locator("#kept")).to_contain_text("the latest 5 that need review")
    with page.expect_file_chooser() as chooser:
        button(page, "Choose a folder").press("Enter")
    chooser.value.set_files(folder)
    expect(page.locator("#summary")).to_contain_text(
        "11 images · 1 to review · 1 could not be read · colours@1 by mean, in full mode"
    )
    cards = page.locator(".result")
    expect(cards.nth(1).get_by_role("heading")).to_have_text(HOSTILE)
    expect(cards.first.locator(".votes li")).to_have_text(["2 of 2 for blueg2 100%g3 100%"])
    shown, badge = (cards.nth(1).locator(part).bounding_box() for part in ("img", ".tag"))
    assert badge["x"] > shown["x"] + shown["width"]

    columns = list(download(page)[0])
    assert columns[5:8] == [f"p({label})" for label in (HOSTILE, LONG, "blue")]
    page.get_by_label("Sort").select_option("uncertainty")
    expect(cards.first).to_contain_text("not an image")
    expect(cards.nth(1)).to_contain_text("photos/b <i>.png")
    rows = download(page)
    assert (list(rows[0]), columns[-2:]) == (columns, ["review_reasons", "votes"])
    assert (len(rows), rows[1]["label"], rows[1]["needs_review"]) == (11, f"'{HOSTILE}", "yes")
    assert (rows[1]["ensemble"], rows[1]["precision"]) == ("colours@1", "fp32")
    assert rows[-1]["votes"] == "g2: blue (0.998) | g3: blue (1.000)"


def test_maps_are_added_to_the_answers_and_count_for_nothing(page, server):
    visit(page, server)
    choose(page, patch(RED), picture(BLUE))
    expect(page.locator(".result")).to_have_count(2)
    counted, held = server.http.get("/ensembles/colours/drift").json()["images"], []
    page.route(PREDICT, lambda route: held.append(route))
    with page.expect_request(PREDICT):
        page.locator("#explain").press("Space")
    expect(page.locator("#summary")).to_contain_text("adding maps")
    assert page.locator(".result").count() == 2
    held[0].continue_()
    expect(page.locator(".result canvas")).to_have_count(1)
    expect(page.locator(".result").last).to_contain_text("no part counted more than another")
    assert server.http.get("/ensembles/colours/drift").json()["images"] == counted


def test_the_rule_and_mode_are_chosen_and_every_member_is_shown(page, server, name, tmp_path):
    add_version(server.registry, tmp_path, name, gains=range(1, 13))
    visit(page, server)
    page.locator("#ensemble").select_option(f"{name}@4")
    sent = record(page, "/predict")
    choose(page, picture(GREEN))
    expect(page.locator(".vote")).to_have_count(12)
    page.locator("#mode").select_option("adaptive")
    expect(page.locator("#summary")).to_contain_text("by mean, in adaptive mode")
    page.locator("#rule").select_option("majority")
    expect(page.locator("#summary")).to_contain_text("by majority, in full mode")
    expect(page.locator("#mode option")).to_have_count(1)
    assert ["track=true" in url for url in sent] == [True, False, False]
    assert "fusion" not in sent[0]  # or a shadow would pass it over
    assert page.locator(".votes").evaluate("list => list.scrollHeight == list.clientHeight")
    page.get_by_text("What do rule, mode, entropy and coverage mean?").click()
    expect(page.get_by_text("How unsure the answer is")).to_be_visible()


def test_images_follow_a_promotion_that_was_made_elsewhere(page, server, name):
    visit(page, server)
    page.locator("#ensemble").select_option(f"{name}@live")
    choose(page, picture(RED))
    expect(page.locator(".result")).to_have_count(1)
    server.admin("PUT", f"/ensembles/{name}/aliases/live", json={"version": 2})
    choose(page, picture(BLUE))
    expect(page.locator("#ensemble :checked")).to_have_text(f"{name}@live (version 2)")
    assert [row["ensemble"] for row in download(page)] == [f"{name}@1", f"{name}@2"]


def test_clear_cancels_the_pending_request(page, server):
    visit(page, server)
    page.route(PREDICT, lambda _: None, times=1)
    with page.expect_request(PREDICT):
        choose(page, picture(RED))
    with page.expect_event("requestfailed"):
        button(page, "Clear").click()
    choose(page, picture(BLUE))
    expect(page.locator(".result h3")).to_have_text(["blue"])
    expect(page.get_by_role("alert")).to_be_hidden()


def test_leaving_warns_until_the_answers_are_downloaded(page, server):
    warnings = []
    page.on("dialog", lambda dialog: (warnings.append(dialog.type), dialog.accept()))
    visit(page, server)
    for saved in (False, True):
        page.get_by_role("heading", name="Drop images").click()  # an untouched page may not warn
        choose(page, picture(RED))
        expect(page.locator(".result")).to_have_count(1)
        if saved:
            download(page)
        page.reload()
        assert warnings == ["beforeunload"]


def test_a_busy_server_is_waited_for_but_not_for_ever(page, server):
    visit(page, server)
    refuse(page, PREDICT, 429, "the queue is full", times=13)
    choose(page, picture(BLUE))
    expect(page.get_by_role("alert")).to_have_text("The server is too busy: the queue is full")
    button(page, "Try again").click()
    expect(page.locator(".result h3")).to_have_text(["blue"])
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_file_that_is_too_large_harms_no_other(page, server):
    visit(page, server)
    choose(page, picture(BLUE), picture(RED, (700, 700), "BMP"), picture(BLUE))
    expect(page.locator(".result h3")).to_have_text(["blue", "1.png", "blue"])
    expect(page.locator(".result").nth(1)).to_contain_text("over the limit of 1 MB")


def test_after_a_failure_the_csv_lists_every_file_and_the_work_resumes(page, server):
    visit(page, server)
    choose(page, picture(BLUE))
    expect(page.locator(".result")).to_have_count(1)
    page.route(PREDICT, lambda route: route.fulfill(status=502, body="<h1>Bad Gateway"), times=1)
    choose(page, picture(RED), picture(GREEN))
    expect(page.get_by_role("alert")).to_have_text("The server answered 502.")
    expect(page.locator("#summary")).to_contain_text("1 of 3 images")
    assert [row["error"].split(":")[0] for row in download(page)] == ["", *["not_answered"] * 2]
    button(page, "Try again").click()
    expect(page.locator(".result h3")).to_have_text(["blue", HOSTILE, LONG])


def test_a_long_csv_is_put_together_from_its_parts(page, server):
    visit(page, server)
    script = """async () => {
        const { downloadCsv } = await import("./console/csv.js");
        await downloadCsv("colours@1", Array.from({ length: 250 }, (_, n) => ({ name: `${n}` })));
    }"""
    with page.expect_download() as started:
        page.evaluate(script)
    rows = csv.DictReader(started.value.path().read_text("utf-8-sig").splitlines())
    assert [row["filename"] for row in rows] == [str(number) for number in range(250)]


def test_dropped_files_that_are_all_bad_each_say_why(page, server):
    visit(page, server)
    script = """contents => {
        const dataTransfer = new DataTransfer();
        contents.forEach((text, index) => dataTransfer.items.add(
            new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], `${index}.png`)));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.evaluate(script, [base64.b64encode(each).decode() for each in (b"", picture(RED)[:60])])
    expect(page.locator(".result .tag")).to_have_text(["empty", "truncated"])


def test_an_empty_registry_a_queue_that_is_off_and_a_lost_server_are_explained(
    page, registry, tmp_path
):
    with serving(registry.home, "--api-key", "key") as empty:
        page.goto(empty.url)
        expect(page.get_by_role("dialog")).to_contain_text("This needs the API key")
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("dialog")).to_contain_text("does not know that key")
        page.keyboard.type("key\n")
        expect(page.get_by_text("polyvote train")).to_be_visible()
        add_version(registry, tmp_path, "colours", gains=[1])
        button(page, "Look again").click()
        expect(page.locator("#kept")).to_contain_text("not kept, unless you label them")
        page.get_by_role("link", name="Review").click()
        expect(page.get_by_text("--review-queue N")).to_be_visible()
        expect(page.get_by_text("There is nothing to review")).to_be_visible()
    page.get_by_role("link", name="Ensembles").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
