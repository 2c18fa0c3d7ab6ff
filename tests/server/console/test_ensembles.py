from playwright.sync_api import expect

from polyvote.ensembling.metrics import Metrics, PairedCounts
from polyvote.models.manifest import Bundle
from tests.server.console.pages import GREYISH, button, choose, cut_off, refuse, visit
from tests.support.models import GREEN, RED, bundle_of, colour_bundle, colour_model, picture
from tests.support.server import serving, wait_for


def open_ensemble(page, server, name, key="secret"):
    visit(page, server, "#ensembles", key)
    page.locator("#shown-ensemble").select_option(name)


def live_moves(server, name):
    history = server.registry.describe(name).history
    return [move.version for move in history if move.alias == "live"]


def make_live(server, name, *versions):
    for version in versions:
        server.registry.move_alias(name, "live", version)


def test_both_pages_open_on_the_default_and_a_wrong_key_is_refused(page, server):
    visit(page, server)
    expect(page.locator("#ensemble")).to_have_value("colours@live")
    page.get_by_role("link", name="Ensembles").press("Enter")
    expect(page.get_by_role("heading", name="Versions of colours")).to_be_visible()
    button(page, "Key").click()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("dialog")).to_contain_text("does not know that key")


def test_a_version_is_promoted_and_rolled_back_by_keyboard(page, server, name):
    open_ensemble(page, server, name, key=None)
    button(page, f"Promote {name}@2").press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("This needs the admin token")
    page.keyboard.type("colleague\n")
    expect(page.get_by_role("dialog")).to_contain_text("the feedback token, not the admin token")
    page.keyboard.type("secret\n")
    expect(page.locator("#status")).to_have_text(f"{name}@2 is now live.")
    button(page, "Roll back to @1").press("Enter")
    expect(page.locator("#history li")).to_contain_text(
        ["live rolled back to @1", "live moved to @2", "live moved to @1"]
    )
    expect(page.locator("#status")).to_have_text(f"{name}@1 is now live.")
    make_live(server, name, 3)
    button(page, "Refresh").click()
    expect(page.locator("#history li")).to_have_count(4)
    assert page.locator("#status").text_content() == ""


def test_a_stale_page_makes_no_move(page, server, name):
    make_live(server, name, 2)
    open_ensemble(page, server, name)
    make_live(server, name, 3, 2)  # the same version is live, but another came before it
    button(page, "Roll back to @1").click()
    expect(page.get_by_role("alert")).to_contain_text("would go back to version 3, not 1")
    make_live(server, name, 1)
    button(page, f"Promote {name}@3").click()
    expect(page.get_by_role("alert")).to_contain_text("is version 1, not version 2")
    expect(button(page, "Roll back to @2")).to_be_visible()
    assert live_moves(server, name) == [1, 2, 3, 2, 1]


def test_a_double_click_or_a_click_during_a_load_makes_no_second_move(page, server, name):
    make_live(server, name, 2, 3)
    open_ensemble(page, server, name)
    button(page, "Roll back to @2").click()
    button(page, "Roll back to @1").dispatch_event("click", {"detail": 2})

    held, other = [], button(page, f"Promote {name}@1")
    page.route("**/aliases/live", lambda route: held.append(route))
    place = other.bounding_box()
    button(page, f"Promote {name}@3").dblclick()
    expect(page.locator("#status")).to_contain_text(f"Loading {name}@3")
    assert other.bounding_box() == place
    other.click()
    expect(page.get_by_role("alert")).to_contain_text("still loading")
    [request] = held
    request.continue_()
    expect(page.locator("#status")).to_have_text(f"{name}@3 is now live.")
    assert live_moves(server, name) == [1, 2, 3, 2, 3]


def test_force_is_offered_only_after_a_clearly_worse_version_is_refused(page, server, name):
    first, second, _ = server.registry.describe(name).versions
    server.registry.record_comparison(second, first, PairedCounts(200, gained=1, lost=20))
    open_ensemble(page, server, name)
    expect(page.locator(".worse")).to_contain_text(f"worse than {name}@1: gained 1 and lost 20")
    expect(page.locator(".better")).to_contain_text(f"better than {name}@2: gained 20 and lost 1")
    refuse(page, "**/aliases/live", 500, "see the log")
    button(page, f"Promote {name}@2").click()
    expect(page.get_by_role("alert")).to_have_text("The server failed: see the log")
    for answer in ("Cancel", "Promote anyway"):
        button(page, f"Promote {name}@2").click()
        expect(page.get_by_role("dialog")).to_contain_text(f"{name}@2 is clearly worse")
        assert live_moves(server, name) == [1]
        button(page, answer).click()
    expect(page.locator("#status")).to_have_text(f"{name}@2 is now live.")


def test_with_many_versions_the_comparison_and_the_status_are_in_view(page, server, name, tmp_path):
    for number in range(12):  # their members have the same name, and other weights
        model = colour_model(tmp_path / str(number) / "m1.onnx", gain=number + 5)
        server.registry.add_version(bundle_of(name, [model]))
    open_ensemble(page, server, name)
    for version in (4, 5):
        page.get_by_label(f"Compare {name}@{version}").check()
    expect(page.locator(".differs th")).to_have_text(["Members"])
    expect(page.locator(".differs")).to_be_in_viewport()
    assert cut_off(page) == []
    button(page, "Close").click()
    button(page, f"Promote {name}@2").click()
    expect(page.locator("#status")).to_have_text(f"{name}@2 is now live.")
    expect(page.locator("#status")).to_be_in_viewport(ratio=1)


def test_drift_is_told_in_words(page, server, name, tmp_path):
    figures = {"accuracy": 0.9, "accuracy_interval": (0.8, 1), "log_loss": 0.1, "members": ()}
    check = Metrics(images=100, confidence=0.99, review_rate=0.02, **figures)
    bundle = colour_bundle(tmp_path, name)
    manifest = bundle.manifest.model_copy(update={"metrics": {"check": check}})
    server.registry.add_version(Bundle(manifest, bundle.files), promote=True)
    open_ensemble(page, server, name)
    expect(page.locator("#drift")).to_contain_text("It takes 50 images to tell.")
    server.predict(*[picture(GREYISH)] * 50, ensemble=name)
    button(page, "Refresh").click()
    expect(page.locator("#drift-alarm")).to_be_in_viewport()
    expect(page.locator("#drift .reasons")).to_contain_text("100% of the answers are unsure")
    expect(page.locator(".drifted").first.locator("td")).to_have_text(["100%", "2%", "> 52%"])
    expect(page.locator(".drifted", has_text="Mean confidence")).to_contain_text("99%< 74%")
    expect(page.locator(".mix tbody tr")).to_contain_text(["red100%"])
    refuse(page, "**/drift", 500, "see the log")
    button(page, "Refresh").click()
    expect(page.locator("#drift")).to_contain_text("see the log")


def test_a_shadow_is_started_read_and_stopped(page, server, name, tmp_path):
    swapped = colour_model(tmp_path / "m.onnx", order=(0, 2, 1))
    server.registry.add_version(bundle_of(name, [swapped]))
    open_ensemble(page, server, name)
    button(page, f"Shadow with {name}@4").click()
    expect(page.locator("#shadow")).to_contain_text("has answered nothing yet")
    server.predict(picture(RED), picture(GREEN), ensemble=name)
    wait_for(lambda: server.http.get(f"/ensembles/{name}/shadow").json()["images"] == 2)
    button(page, "Refresh").click()
    expect(page.locator("#shadow")).to_contain_text("on 50.0% of 2 images")
    expect(page.locator("#shadow tbody tr")).to_have_text(["greenblue1"])
    server.registry.move_alias(name, "shadow", 3)
    button(page, "Stop the shadow").click()
    expect(page.get_by_role("alert")).to_contain_text("is version 3, not version 4")
    button(page, "Stop the shadow").click()
    expect(page.locator("#shadow")).to_contain_text("Press Shadow beside a version")
    assert server.registry.describe(name).aliases == {"live": 1}


def test_a_pinned_server_does_not_claim_to_use_what_was_promoted(page, registry, tmp_path):
    for gain in (1, 2):
        registry.add_version(colour_bundle(tmp_path, gains=[gain]))
    with serving(registry.home, "--ensemble", "colours@1") as pinned:
        visit(page, pinned, "#ensembles", key="secret")
        button(page, "Promote colours@2").click()
        expect(page.locator("#status")).to_contain_text("goes on using colours@1")
        page.get_by_role("link", name="Classify").click()
        choose(page, picture(RED))
        expect(page.locator("#summary")).to_contain_text("colours@1 by mean")
