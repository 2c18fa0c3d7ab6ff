"""The options that users choose, and their limits. Light to import, so `--help` is instant."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

MAX_PIXELS = 128_000_000
MAX_IMAGE_BYTES = 1 << 30
MAX_INPUT_SIDE = 2048
MAX_MEMBERS = 1024
MOST_EXPLAINED = 6  # members whose maps are averaged
DEFAULT_COVERAGE = 0.95  # of prediction sets


Value = TypeVar("Value")
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
EngineName = Literal["auto", "onnxruntime", "openvino", "tensorrt", "torch"]
Mode = Literal["full", "adaptive"]


def setting(default: Value, description: str, **flag: Any) -> Value:
    """A dataclass field that the CLI offers as a flag and as a `POLYVOTE_*` variable."""
    return field(default=default, metadata={"help": description, **flag})


@dataclass(frozen=True)
class EngineOptions:
    device: Device = setting("auto", "Where members run. `cuda` fails without a working GPU.")
    precision: Precision = setting("auto", "`auto` takes the fastest that matches float32.")
    engine: EngineName = setting("auto", "`auto` takes the fastest that matches float32.")
    cores: int | None = setting(
        None, "Cores for the members.", min=1, show_default="all that the process may use"
    )
