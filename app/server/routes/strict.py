"""Refuses query parameters that a route would ignore."""

from fastapi import Depends, Request

from polyvote.common.errors import InvalidInputError


async def _refuse_unknown_parameters(request: Request) -> None:
    """Otherwise `DELETE /ensembles/name?version=2` would delete every version."""
    known = [field.alias for field in request.scope["route"].dependant.query_params]
    if request.method != "GET" and (unknown := set(request.query_params) - set(known)):
        takes = ", ".join(known) or "no query parameters"
        raise InvalidInputError(f"cannot use {min(unknown)[:40]!r}: this route takes {takes}")


KnownQuery = Depends(_refuse_unknown_parameters)
