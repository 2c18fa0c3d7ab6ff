"""Reads `PredictOptions` from a query or a v2 request, and describes them in OpenAPI."""

import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar

from pydantic import BaseModel, Field, create_model

from polyvote.common.options import PredictOptions

Options = TypeVar("Options", bound=PredictOptions)


def parameters_model(
    options: type[PredictOptions], base: type[BaseModel], omit: Collection[str] = ()
) -> type[BaseModel]:
    """A pydantic model with a field for each option. One that has a parser is taken as text."""
    fields: dict[str, Any] = {
        field.name: (
            str | None if "parser" in field.metadata else field.type,
            Field(
                field.default,
                description=field.metadata["help"],
                json_schema_extra=field.metadata.get("schema"),
            ),
        )
        for field in dataclasses.fields(options)
        if field.name not in omit
    }
    return create_model(options.__name__, __base__=base, **fields)


def read_options(options: type[Options], parameters: BaseModel, max_pixels: int) -> Options:
    """The options that a request set. It may lower the server's `max_pixels`, but not raise it."""
    given = {
        field.name: field.metadata.get("parser", lambda value: value)(
            getattr(parameters, field.name)
        )
        for field in dataclasses.fields(options)
        if field.name in parameters.model_fields_set
    }
    given["max_pixels"] = min(max_pixels, given.get("max_pixels", max_pixels))
    return options(**given)
