"""Times `Preprocessing.decode` against the usual open, convert and resize.

Run as `python -m benchmarks.decode`.
"""

import io
import statistics
import time
from collections.abc import Callable

import numpy as np
from PIL import Image

from polyvote.common.arrays import Pixels
from polyvote.images.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(height=224, width=224)
# Format, width, height and rounds.
CASES = [
    ("JPEG", 4000, 3000, 15),
    ("JPEG", 500, 500, 300),
    ("JPEG", 100, 100, 1000),
    ("PNG", 500, 500, 300),
    ("PNG", 100, 100, 1000),
]


def photo(format_name: str, width: int, height: int) -> bytes:
    """Detail at every scale and some sensor noise, so that it compresses as a photograph does."""
    random = np.random.default_rng(0)
    pixels = 128 + 3 * random.standard_normal((height, width, 3), np.float32)
    for step, contrast in [(256, 0.5), (64, 0.3), (16, 0.2), (4, 0.1)]:
        coarse = random.integers(256, size=(height // step + 2, width // step + 2, 3), dtype="u1")
        pixels += contrast * (np.asarray(Image.fromarray(coarse).resize((width, height))) - 128.0)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, format_name, quality=90)
    return file.getvalue()


def usual(data: bytes) -> Pixels:
    image = Image.open(io.BytesIO(data)).convert("RGB")
    size = PREPROCESSING.width, PREPROCESSING.height
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC))


def time_ms(decode: Callable[[bytes], Pixels], data: bytes) -> float:
    start = time.perf_counter()
    decode(data)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    print("| File | Size (kB) | Usual (ms) | Polyvote (ms) | Speed-up | Mean difference (0-255) |")
    print("|---|---|---|---|---|---|")
    for format_name, width, height, rounds in CASES:
        data = photo(format_name, width, height)
        difference = np.abs(usual(data).astype(int) - PREPROCESSING.decode(data)).mean()
        # The two take turns, so that other load on the machine falls on both alike.
        pairs = [(time_ms(usual, data), time_ms(PREPROCESSING.decode, data)) for _ in range(rounds)]
        usual_ms, our_ms = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"| {width} x {height} {format_name} | {len(data) / 1000:.0f} | {usual_ms:.2f} "
            f"| {our_ms:.2f} | {usual_ms / our_ms:.2f}x | {difference:.2f} |"
        )


if __name__ == "__main__":
    main()
