"""scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI) as a folder of images."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

_TEST_EVERY = 10


def write_digits(folder: Path) -> Path:
    """Write `train/` and `test/` of class folders, and return one of the test images."""
    digits = load_digits()
    paths = []
    for index, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        split = "train" if index % _TEST_EVERY else "test"
        paths.append(folder / split / str(label) / f"{index}.png")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.round(ink * 255 / 16).astype(np.uint8)).save(paths[-1])
    return paths[0]
