"""`Client`: sends images and feedback to a running server, and chooses which version it serves."""

import dataclasses
import os
import random
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import httpx
import numpy as np

from polyvote.common.errors import ImageError, InferenceError, ServerError
from polyvote.common.options import RequestOptions, keywords_from
from polyvote.common.records import LIVE, check_name
from polyvote.images.inputs import (
    EncodedArray,
    ImageSource,
    as_png,
    check_array,
    listed,
    name_of,
    read_file,
)
from polyvote.inference.replies import Failure, Prediction, Predictions, PredictReply, Problem

_MAX_FILES, _MAX_BYTES = 64, 16 << 20  # in one request


class _File(NamedTuple):
    name: str
    content: bytes | ImageError


class Client:
    """Safe to share between threads."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout_s: float = 300,
        patience_s: float = 120,
    ) -> None:
        """`patience_s` is how long one request is retried while the server is busy.

        To promote or roll back, give the admin token as the `api_key`. To send feedback, give
        that or the feedback token.
        """
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout_s)
        self._patience_s = patience_s

    @keywords_from(RequestOptions)
    def predict(
        self, images: Iterable[ImageSource] | ImageSource, options: RequestOptions
    ) -> Predictions:
        """One result for each image, in order, and all from one version, however many there are."""
        query = _query(options)
        batches = _batches(listed(images))
        return Predictions(each for files in batches for each in self._predict(files, query))

    def feedback(
        self,
        name: str,
        image: ImageSource,
        label: str,
        *,
        sender: str | None = None,
        new_label: bool = False,
    ) -> str:
        """Have the server keep an image with its right label, for `train`. Returns its id."""
        if isinstance(content := _content(image), ImageError):
            raise content
        form = {"label": label, "sender": sender or "", "new_label": new_label}
        file = {"file": (Path(name_of(image, 0)).name, content, _media_type(content))}
        path = f"ensembles/{check_name(name)}/feedback"
        return str(self._request("POST", path, data=form, files=file).json()["id"])

    def drift(self, name: str) -> dict[str, Any]:
        """The live version's recent images against its held-out ones, as `/drift` has them."""
        return dict(self._request("GET", f"ensembles/{check_name(name)}/drift").json())

    def ensembles(self) -> list[dict[str, Any]]:
        """Each ensemble with its aliases and versions, as `GET /ensembles` lists them."""
        return list(self._request("GET", "ensembles").json()["ensembles"])

    def promote(self, name: str, version: int, *, force: bool = False) -> None:
        """Make a version live. One that was found clearly worse needs `force`."""
        target = {"version": version, "force": force}
        self._request("PUT", f"ensembles/{check_name(name)}/aliases/{LIVE}", json=target)

    def rollback(self, name: str) -> int:
        """Undo the last promotion. Returns the version that is live now."""
        return int(
            self._request("POST", f"ensembles/{check_name(name)}/rollback").json()["version"]
        )

    def _predict(self, files: list[_File], query: dict[str, Any]) -> list[Prediction | Failure]:
        readable = [file.content for file in files if isinstance(file.content, bytes)]
        results = iter(self._send(readable, query) if readable else ())
        return [
            Failure(filename=name, error=Problem.of(content))
            if isinstance(content, ImageError)
            else next(results).model_copy(update={"filename": name})
            for name, content in files
        ]

    def _send(self, files: list[bytes], query: dict[str, Any]) -> list[Prediction | Failure]:
        try:
            reply = PredictReply.model_validate_json(self._post(files, query))
        except ServerError as error:
            # The server refuses a request that is too large, or has no good image, as a whole.
            if error.code not in (*ImageError.CODES, InferenceError.code):
                raise
            if len(files) == 1:
                return [Failure(filename="", error=Problem.of(error))]
            half = len(files) // 2
            return self._send(files[:half], query) + self._send(files[half:], query)
        query["ensemble"] = f"{reply.ensemble}@{reply.version}"  # a promotion may come meanwhile
        return reply.predictions

    def _post(self, files: list[bytes], query: dict[str, Any]) -> bytes:
        form = [("files", ("image", content, _media_type(content))) for content in files]
        return self._request("POST", "predict", params=query, files=form).content

    def _request(self, method: str, path: str, **content: Any) -> httpx.Response:
        deadline = time.monotonic() + self._patience_s
        while True:
            try:
                response = self._http.request(method, path, **content)
            except httpx.HTTPError as error:
                raise ServerError("unreachable", f"{self._http.base_url}: {error!r}") from error
            if response.is_success:
                return response
            wait = response.headers.get("retry-after", "")
            if not wait.isdecimal():
                raise _error_of(response)
            if time.monotonic() + int(wait) > deadline:
                cause = _error_of(response)
                raise ServerError("unavailable", f"gave up waiting; {cause.code}: {cause}")
            time.sleep(int(wait) * random.uniform(1, 1.25))  # jitter spreads the retries out

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _query(options: RequestOptions) -> dict[str, Any]:
    """Defaults are left to the server."""
    return {
        field.name: ",".join(map(str, value)) if "parser" in field.metadata else value
        for field in dataclasses.fields(options)
        if (value := getattr(options, field.name)) != field.default
    }


def _batches(images: Iterable[ImageSource]) -> Iterator[list[_File]]:
    batch: list[_File] = []
    size = 0
    for number, image in enumerate(images):
        content = _content(image)
        own = len(content) if isinstance(content, bytes) else 0
        if batch and (len(batch) == _MAX_FILES or size + own > _MAX_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(_File(name_of(image, number), content))
        size += own
    if batch:
        yield batch


def _content(image: ImageSource) -> bytes | ImageError:
    try:
        if isinstance(image, np.ndarray):
            return EncodedArray(as_png(check_array(image)))
        return image if isinstance(image, bytes) else read_file(Path(os.fspath(image)))
    except ImageError as error:
        return error


def _media_type(content: bytes) -> str | None:
    return EncodedArray.MEDIA_TYPE if isinstance(content, EncodedArray) else None


def _error_of(response: httpx.Response) -> ServerError:
    try:
        problem = Problem.model_validate(response.json()["error"])
    except ValueError, LookupError, TypeError:  # a proxy's own page
        code = "too_large" if response.status_code == 413 else "http_error"
        problem = Problem(code=code, message=f"{response.status_code} {response.reason_phrase}")
    return ServerError(problem.code, problem.message)
