"""The user's wishes about engines. Light to import, so that the CLI can turn it into flags."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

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
