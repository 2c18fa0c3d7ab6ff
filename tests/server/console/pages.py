"""What a user does in the console, and what several tests look for."""

import csv
import io

from PIL import Image
from playwright.sync_api import expect

from polyvote.models.manifest import Bundle, Manifest
from tests.support.models import colour_model, member_of

WIDTH = 360
HOSTILE = "=<img src=x onerror=alert(1)>"
LONG = "Tomato___Tomato_Yellow_Leaf_Curl_Virus_on_the_underside_of_a_leaf"
GREYISH = 128, 115, 100


def patch(colour, size=(24, 20), format="PNG"):
    """A picture with a black corner, so that its map is not even."""
    image, file = Image.new("RGB", size, colour), io.BytesIO()
    image.paste("black", (0, 0, size[0] // 4, size[1] // 4))
    image.save(file, format)
    return file.getvalue()


def add_version(registry, folder, name, gains, labels=(HOSTILE, LONG, "blue")):
    paths = [colour_model(folder / f"g{gain}.onnx", gain, layers=1) for gain in gains]
    members = [member_of(path, labels) for path in paths]
    files = {member.sha256: path for member, path in zip(members, paths, strict=True)}
    return registry.add_version(Bundle(Manifest.of(name, members), files))


def visit(page, server, address="", key=None):
    if key:
        page.add_init_script(f"sessionStorage.setItem('key', '{key}')")
    page.goto(f"{server.url}/{address}")
    expect(page.locator("nav [aria-current]")).to_be_visible()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, *images):
    files = [
        {"name": f"{number}.png", "mimeType": "image/png", "buffer": image}
        for number, image in enumerate(images)
    ]
    page.locator("#files").set_input_files(files)


def download(page):
    with page.expect_download() as started:
        button(page, "Download CSV").press("Enter")
    return list(csv.DictReader(started.value.path().read_text("utf-8-sig").splitlines()))


def refuse(page, pattern, status, message, times=1):
    error = {"error": {"code": "refused", "message": message}}
    reply = {"status": status, "json": error, "headers": {"Retry-After": "0"}}
    page.route(pattern, lambda route: route.fulfill(**reply), times=times)


def record(page, part):
    """The addresses of the requests that hold `part`, from now on."""
    sent = []
    page.on("request", lambda request: part in request.url and sent.append(request.url))
    return sent


def cut_off(page):
    """The elements that reach past the window, or hide some of their content sideways."""
    return page.evaluate("""() => [...document.querySelectorAll("body, body *")]
        .filter((node) => node.checkVisibility() && !node.closest("svg, select, input"))
        .filter((node) => node.getBoundingClientRect().right > innerWidth + 1
            || (node.clientWidth && node.scrollWidth > node.clientWidth + 1))
        .map((node) => node.outerHTML.slice(0, 120))""")
