"""Writes MNIST as class folders: `python -m benchmarks.mnist mnist.npz DIR [training images]`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image


def main(archive, folder, most=None):
    with np.load(archive) as arrays:
        for split, end in (("train", most and int(most)), ("test", None)):
            pairs = zip(arrays[f"x_{split}"][:end], arrays[f"y_{split}"], strict=False)
            for number, (pixels, label) in enumerate(pairs):
                (place := Path(folder, split, str(label))).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(place / f"{number}.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
