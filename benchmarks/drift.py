"""How often the drift alarm is false, and how soon it notices a change.

`python -m benchmarks.drift DATA... --keep DIR [flags of train]`
"""

import argparse
import io
import random
import statistics
import sys
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageFilter

from benchmarks.report import print_machine, print_table
from benchmarks.tables import learn_and_test
from benchmarks.unfamiliar import version
from polyvote.common.options import EngineOptions, PredictOptions
from polyvote.images import read_image
from polyvote.inference.drift import WINDOW_IMAGES, DriftMonitor
from polyvote.inference.ensemble import Ensemble
from polyvote.inference.postprocessing import Postprocessor
from polyvote.registry import Registry

WINDOWS, TRIALS, FOREIGN_IMAGES = 1000, 20, 15  # the last from each other data set
CHANGES = {
    "grey": lambda picture: picture.convert("L"),
    "blur of 2 px": lambda picture: picture.filter(ImageFilter.GaussianBlur(2)),
    "gamma 0.6": lambda picture: picture.point(lambda level: 255 * (level / 255) ** 0.6),
}


def changed(sample, change):
    picture = change(Image.fromarray(read_image(sample.path.read_bytes())))
    picture.save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def observed(ensemble, images):
    """For each image, what the server gives its drift monitor."""
    options, pipeline = PredictOptions(), ensemble.pipeline
    postprocessor = Postprocessor(ensemble.manifest, options)
    with closing(pipeline.stream(images, lambda x: pipeline.decode("", x, options), "full")) as run:
        return [
            pair
            for items, _ in run
            for pair in zip(items, postprocessor.answer(items), strict=True)
        ]


def fed(ensemble, images):
    monitor = DriftMonitor(ensemble.manifest, ensemble.pipeline.detector)
    for image in images:
        monitor.add(*image)
    return monitor


def images_until_alarm(monitor, images):
    for number, image in enumerate(images, 1):
        monitor.add(*image)
        if monitor.report().drifted:
            return number
    return None


def main(given, flags):
    registry, sets = Registry(given.keep), {data.stem: learn_and_test(data) for data in given.data}
    draw, rows = random.Random(0), []

    def window(images):
        """With repeats only where there are too few."""
        return draw.sample(images * -(-WINDOW_IMAGES // len(images)), WINDOW_IMAGES)

    for name, (learn, test) in sets.items():
        others = [own for other, (_, own) in sets.items() if other != name]
        with Ensemble(version(registry, name, learn, flags), EngineOptions()) as ensemble:
            usual = observed(ensemble, [sample.path for sample in test])
            chosen = draw.sample(test, min(len(test), WINDOW_IMAGES))
            after = {
                kind: observed(ensemble, (changed(sample, change) for sample in chosen))
                for kind, change in CHANGES.items()
            }
            foreign = [s.path for own in others for s in draw.sample(own, FOREIGN_IMAGES)]
            foreign = observed(ensemble, foreign)

        reports = [fed(ensemble, window(usual)).report() for _ in range(WINDOWS)]
        monitor, in_order = fed(ensemble, []), []
        for image in usual:
            monitor.add(*image)
            in_order.append(monitor.report().drifted)
        cells = [
            f"{sum(report.drifted for report in reports)} of {WINDOWS:,}",
            f"{in_order.count(True)} of {len(in_order) - in_order.count(None)}",
        ]
        for kind in (*after, "foreign"):
            delays = []
            for _ in range(TRIALS):
                images = window(after.get(kind, usual))
                if kind == "foreign":
                    images[9::10] = draw.sample(foreign, WINDOW_IMAGES // 10)
                delays.append(images_until_alarm(fed(ensemble, window(usual)), images))
            found = list(filter(None, delays))
            when = f", after {statistics.median(found):.0f}" if found else ""
            cells.append(f"{len(found)} of {TRIALS}{when}")
            print(name, kind, fed(ensemble, images).report().reasons, file=sys.stderr)
        rows.append([name, *cells])
        print(rows[-1], reports[0].signals, file=sys.stderr, flush=True)
    print_machine("onnxruntime")
    header = "False alarms", "In the files' order", *CHANGES, "A tenth foreign"
    print_table(["Alarms, and after how many images", *header], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--keep", type=Path, required=True, help="a home for the versions")
    main(*parser.parse_known_args())
