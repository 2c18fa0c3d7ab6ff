import numpy as np
import pytest
from playwright.sync_api import expect

from polyvote.common.files import hash_bytes
from tests.server.console.pages import (
    GREYISH,
    HOSTILE,
    LONG,
    add_version,
    button,
    choose,
    cut_off,
    patch,
    refuse,
    visit,
)
from tests.support.models import BLUE, GREEN, RED, picture
from tests.support.server import wait_for


def kept(server, name):
    return {entry.id: entry.label for entry in server.registry.feedback.entries(name)}


def wait_for_image(page, position):
    expect(page.locator("#position")).to_contain_text(position)
    expect(page.locator("#choices button").first).to_be_visible()


def open_result(page, server, reference, *images):
    page.add_init_script("sessionStorage.sender = ''")
    visit(page, server, key="colleague")
    page.locator("#ensemble").select_option(reference)
    choose(page, *images)
    button(page, "Enlarge and review 0.png").click()
    wait_for_image(page, f"1 of {len(images)}")


def test_the_queue_is_labelled_by_keyboard(page, server, name):
    images = [picture(np.add(GREYISH, number)) for number in range(4)]
    for number, image in enumerate(images, 1):
        server.predict(image, ensemble=name)
        wait_for(lambda n=number: len(server.registry.feedback.entries(name, queued=True)) == n)
    server.admin("PUT", f"/ensembles/{name}/aliases/live", json={"version": 2})
    visit(page, server, "#review")
    expect(page.get_by_role("dialog")).to_contain_text("needs the feedback token")
    page.keyboard.type("colleague\n")
    expect(page.locator("#open-key")).to_have_text("Key: feedback token")
    page.locator("#source").select_option(name)
    wait_for_image(page, "1 of 4")
    expect(page.locator("#answer")).to_contain_text("The confidence is below 95%.")

    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Who is labelling?")
    page.keyboard.type("Ward 4\n")
    wait_for_image(page, "2 of 4")
    page.keyboard.press("2")
    wait_for_image(page, "3 of 4")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#answer")).to_contain_text("Labelled green")
    page.keyboard.type("LU\n")
    wait_for_image(page, "3 of 4")
    page.keyboard.press("ArrowRight")
    wait_for_image(page, "4 of 4")
    page.keyboard.press("2")
    expect(page.locator("#nothing-to-review")).to_contain_text("3 of 4 images got a label")

    first, second, skipped, last = map(hash_bytes, images)
    assert kept(server, name) == {first: "red", second: "blue", last: "green"}
    entries = server.registry.feedback.entries(name)
    assert {(entry.sender, entry.answer.version) for entry in entries} == {("Ward 4", 1)}
    assert [entry.id for entry in server.registry.feedback.entries(name, queued=True)] == [skipped]
    assert server.http.get(f"/ensembles/{name}/drift?version=1").json()["images"] == 0


def test_a_result_opens_large_with_its_map_over_it(page, server):
    open_result(page, server, "colours@live", patch(GREEN, (900, 300), "TIFF"))
    expect(page.locator("#stage img")).to_have_js_property("naturalWidth", 900)
    expect(page.locator("#legend")).to_contain_text("Counted least")
    shown, laid_over = (page.locator(f"#stage {part}").bounding_box() for part in ("img", "canvas"))
    assert shown == laid_over
    assert shown["width"] == pytest.approx(3 * shown["height"], abs=1)
    assert shown["width"] > 280
    expect(page.locator("#choices button")).to_contain_text([LONG, "blue", HOSTILE])
    assert cut_off(page) == []
    page.keyboard.press("Space")
    expect(page.locator("#reviewer canvas")).to_have_count(0)


def test_a_new_label_is_kept_only_once_it_is_confirmed(page, server, name):
    open_result(page, server, f"{name}@2", picture(RED), picture(BLUE))
    page.keyboard.type("Rust\n")
    expect(page.get_by_role("dialog")).to_contain_text("has no label “Rust”")
    page.keyboard.press("Enter")  # a second Enter must not confirm it unread
    expect(page.locator("#reviewer")).to_have_attribute("aria-busy", "false")
    assert kept(server, name) == {}
    page.keyboard.press("Enter")
    button(page, "Add the label").click()
    wait_for_image(page, "2 of 2")
    page.keyboard.type("ru")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_text(
        ["Rust", "New label “ru”"]
    )
    page.keyboard.press("Escape")
    button(page, "Change").click()
    wait_for_image(page, "1 of 2")
    [entry] = server.registry.feedback.entries(name)
    assert (entry.label, entry.filename, entry.answer.version) == ("Rust", "0.png", 2)
    page.get_by_role("link", name="Classify").click()
    expect(page.locator(".result").first).to_contain_text("Labelled Rust")


def test_a_label_that_is_a_digit_is_its_own_key(page, server, name, tmp_path):
    add_version(server.registry, tmp_path, name, gains=[1], labels=("7", "2", "1"))
    open_result(page, server, f"{name}@4", picture(RED))
    page.keyboard.press("1")
    expect(page.locator("#position")).to_contain_text("1 labelled")
    assert list(kept(server, name).values()) == ["1"]


def test_a_failed_label_stays_and_a_held_key_or_a_double_click_sends_none(page, server, name):
    open_result(page, server, f"{name}@live", picture(RED), picture(BLUE))
    refuse(page, "**/feedback", 507, "the disk is full")
    page.keyboard.down("2")
    expect(page.get_by_role("alert")).to_have_text("The server failed: the disk is full")
    expect(page.locator("#position")).to_have_text("1 of 2 · 0 labelled")
    page.keyboard.down("2")
    page.locator("#choices button").last.dispatch_event("click", {"detail": 2})
    refuse(page, "**/feedback", 429, "the queue is full")
    page.keyboard.press("Enter")
    wait_for_image(page, "2 of 2")
    assert kept(server, name) == {hash_bytes(picture(RED)): "red"}


def test_a_queued_image_that_cannot_be_loaded_says_so(page, server, name):
    server.predict(picture(GREYISH), ensemble=name)
    wait_for(lambda: server.registry.feedback.entries(name, queued=True))
    visit(page, server, "#review", key="colleague")
    refuse(page, f"**/{name}/review/*", 503, "try later")
    page.locator("#source").select_option(name)
    expect(page.locator("#stage")).to_contain_text("try later")
    server.registry.feedback.delete(name, [hash_bytes(picture(GREYISH))])
    button(page, "Try again").click()
    expect(page.locator("#stage")).to_contain_text("no longer in the queue")
    button(page, "Refresh").click()
    expect(page.get_by_text("The queue is empty")).to_be_visible()
