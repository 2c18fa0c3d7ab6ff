"""The models that an engine loads for a version: its members, with shared layers taken out."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from polyvote.common.errors import ModelError
from polyvote.engines.interface import ModelSpec
from polyvote.models.features import count_features, with_features
from polyvote.models.manifest import Bundle
from polyvote.models.sharing import find_parts


def model_specs(
    bundle: Bundle, precision: str, cache: Path | None = None, features_of: int | None = None
) -> list[ModelSpec]:
    """Shared layers in the order in which they run, and then one for each member in its order.

    The output of the member `features_of` also has what its last layer reads.
    """
    manifest, shared = bundle.manifest, []
    own = [_whole(bundle, index, precision, cache) for index in range(len(manifest.members))]
    if features_of is not None:
        own[features_of] = _with_features(own[features_of])
    # Only members that are known to be built alike, or not known at all, are worth reading.
    alike = defaultdict(list)
    for spec, member in zip(own, manifest.members, strict=True):
        alike[member.preprocessing, member.architecture].append(spec)
    for specs in (each for each in alike.values() if len(each) > 1):
        for part in find_parts([spec.load for spec in specs], specs[0].preprocessing):
            users = [specs[position] for position in part.members]
            spec = replace(
                users[0],
                reads=part.reads,
                rewritten=part.source,
                cache=users[0].cache and users[0].cache / part.key[:16],
            )
            if part.writes:
                members, rank = tuple(u.members[0] for u in users), min(u.rank for u in users)
                spec = replace(spec, name="the shared layers", members=members, rank=rank)
                shared.append(replace(spec, writes=part.writes, outputs=0))
            else:
                own[spec.members[0]] = spec
    return [*shared, *own]


def _whole(bundle: Bundle, index: int, precision: str, cache: Path | None) -> ModelSpec:
    member = bundle.manifest.members[index]
    digest = bundle.runs_as(member, precision)
    return ModelSpec(
        f"member {member.name}",
        bundle.files[digest],
        member.preprocessing,
        outputs=len(member.labels),
        members=(index,),
        rank=bundle.manifest.early_exit_rule.order.index(index),
        cache=cache and cache / digest,
    )


def _with_features(spec: ModelSpec) -> ModelSpec:
    if not (count := count_features(spec.path)):
        raise ModelError("the member that tells unfamiliar images does not end in a linear layer")
    return replace(
        spec,
        outputs=spec.outputs + count,
        rewritten=partial(with_features, spec.path),
        cache=spec.cache and spec.cache / "features",
    )
