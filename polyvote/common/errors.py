"""Every failure that a user can act on. The server and the CLI each translate these once."""

from typing import Literal, get_args

ImageErrorCode = Literal[
    "empty",
    "not_an_image",
    "truncated",
    "multi_page",
    "too_large",
    "unsupported",
    "intensity_mismatch",
    "unreadable",
]


class PolyvoteError(Exception):
    """A failure with a stable `code` for programs and a message for people."""

    code: str = "error"


class InvalidInputError(PolyvoteError):
    """An argument, a request or a manifest makes no sense as given."""

    code = "invalid_input"


class ImageError(InvalidInputError):
    """One image cannot be turned into pixels. It harms no other image."""

    CODES = get_args(ImageErrorCode)

    def __init__(self, code: ImageErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[type[ImageError], tuple[str, str]]:
        return type(self), (self.code, str(self))


class DataError(InvalidInputError):
    """A data set cannot be used as it stands."""

    code = "invalid_data"


class ModelError(InvalidInputError):
    """An ONNX file is not a working image classifier."""

    code = "invalid_model"


class NotFoundError(PolyvoteError):
    """No ensemble, version, alias, member or file has that name."""

    code = "not_found"


class ConflictError(PolyvoteError):
    """The request is well formed, but the present state forbids it."""

    code = "conflict"


class DamagedFileError(ConflictError):
    """A stored file is missing, or no longer has the hash that it was stored under."""

    code = "damaged_file"


class EngineError(ConflictError):
    """The engine, device or precision asked for does not work on this machine."""

    code = "engine_unavailable"


class LoadError(EngineError):
    """An engine cannot load a member."""


class InferenceError(EngineError):
    """A loaded member failed to give an answer. The image is not to blame."""

    code = "inference_failed"


class StorageError(PolyvoteError):
    """The registry cannot be read or written: a full disk, say, or a newer release's format."""

    code = "storage_failed"


class ServerError(PolyvoteError):
    """A server refused a client's request, with this `code`, or could not be reached."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class ClusterError(PolyvoteError):
    """A Ray cluster cannot be reached, or cannot do the work."""

    code = "cluster_failed"


class TrainingError(PolyvoteError):
    """Training cannot start, or gave a network that must not be registered."""

    code = "training_failed"
