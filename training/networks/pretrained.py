"""The starting weights that Polyvote chooses itself, and the fetching of any weights."""

from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import constants

from polyvote.common.errors import TrainingError

_FILE = "model.safetensors"
_LONGEST_WAIT_S = 86_400


class Pretrained(NamedTuple):
    model: str
    """timm's name for it."""
    revision: str
    licence: str
    megabytes: int
    gigaflops: float
    """For one image of 224 px."""

    @property
    def hub_id(self) -> str:
        return f"timm/{self.model}"

    @property
    def is_downloaded(self) -> bool:
        found = huggingface_hub.try_to_load_from_cache(self.hub_id, _FILE, revision=self.revision)
        return isinstance(found, str)

    def __str__(self) -> str:
        return f"{self.hub_id} ({self.megabytes} MB, {self.licence})"


PRETRAINED = {
    "resnet50": Pretrained(
        "resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa", "BSD-3-Clause", 102, 8.2
    ),
    "resnet18": Pretrained(
        "resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", "Apache-2.0", 47, 3.6
    ),
    "dinov2-small": Pretrained(
        "vit_small_patch14_dinov2.lvd142m",
        "4610ca143709d58a633b6397a74412c2c3842454",
        "Apache-2.0",
        88,
        12.2,
    ),
    "dinov2-base": Pretrained(
        "vit_base_patch14_dinov2.lvd142m",
        "4685c99dabffe5affac90bd99dbffd25801ae58d",
        "Apache-2.0",
        346,
        46.3,
    ),
    "convnext-tiny": Pretrained(
        "convnext_tiny.fb_in22k", "342f2588bb2ea79d793d0712c9be16ec6ae0149a", "Apache-2.0", 178, 8.9
    ),
}


def fetch_weights(source: str) -> Path:
    """From a safetensors file, or a repository on the hub."""
    path = Path(source).expanduser()
    if path.suffix == ".safetensors":
        if not path.is_file():
            raise TrainingError(f"there is no file {path}")
        return path
    if path.exists():
        raise TrainingError(
            f"{path} is not a .safetensors file. Other formats are pickles, which can run code; "
            "convert it with safetensors.torch.save_file"
        )
    return download(source, _FILE, ". Without a network, pass --weights FILE.safetensors")


def download(repository: str, name: str, advice: str = "") -> Path:
    """One file from the hub, at the pinned revision if the repository has one."""
    pinned = (each.revision for each in PRETRAINED.values() if each.hub_id == repository)
    # Some set HF_HUB_ETAG_TIMEOUT to years, for "never", and httpcore2 2.19 overflows on that.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_S)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=next(pinned, None)))
    except Exception as error:  # the hub's client raises its transport's errors too
        what = "the weights" if name == _FILE else f"{name} of"
        raise TrainingError(
            f"cannot download {what} {repository} from the Hugging Face hub "
            f"({str(error)[:200]}){advice}"
        ) from error
