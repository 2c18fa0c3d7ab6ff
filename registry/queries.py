"""Reads and writes the tables inside a transaction, and converts between rows and records.

A look-up that fails says what there is instead.
"""

import contextlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field
from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session, aliased

from polyvote.common.errors import ConflictError, NotFoundError
from polyvote.common.records import LIVE, Record, Reference, validating
from polyvote.ensembling.metrics import PairedCounts
from polyvote.models.manifest import Manifest, Member
from polyvote.models.variants import Variant
from polyvote.registry.tables import (
    AliasMoveRow,
    AliasRow,
    ComparisonRow,
    EnsembleRow,
    IdentityRow,
    MemberRow,
    PlacementRow,
    VariantRow,
    VersionRow,
)

HOW_TO_TRAIN = "train one with `polyvote train DATA --name NAME`, or use `polyvote import`"


class AliasMove(Record):
    alias: str
    version: int
    rollback: bool
    moved_at: datetime


class PairedComparison(Record):
    """What `evaluate --against` last found for two versions, on the same images."""

    version: int
    against: str = Field(description="The other version, as NAME@VERSION.")
    images: int
    gained: int = Field(description="Images that only `version` gets right.")
    lost: int = Field(description="Images that only the other one gets right.")
    p_value: float = Field(description="Of McNemar's exact test.")
    verdict: Literal["better", "worse", "unclear"] = Field(description="On `version`.")


class EnsembleEntry(Record):
    name: str
    aliases: dict[str, int]
    versions: list[Manifest]
    history: list[AliasMove]
    rollback_version: int | None
    comparisons: list[PairedComparison]


def identity(session: Session) -> IdentityRow:
    return session.scalars(select(IdentityRow)).one()


def ensemble_names(session: Session) -> list[str]:
    """Those that have a version."""
    # Sorted here, since each database has its own idea of order.
    return sorted(session.scalars(select(EnsembleRow.name).join(VersionRow).distinct()))


def find_ensemble(session: Session, name: str) -> EnsembleRow:
    query = select(EnsembleRow).join(VersionRow).where(EnsembleRow.name == name).limit(1)
    if ensemble := session.scalar(query):
        return ensemble
    names = ensemble_names(session)
    advice = f"the registry has {', '.join(names[:20])}" if names else HOW_TO_TRAIN
    raise NotFoundError(f"there is no ensemble named {name}; {advice}")


def find_version(session: Session, reference: Reference) -> VersionRow:
    ensemble = find_ensemble(session, reference.name)
    target = reference.target
    number = target if isinstance(target, int) else aliases(session, ensemble).get(target)
    query = select(VersionRow).filter_by(ensemble_id=ensemble.id, number=number)
    if version := session.scalar(query):
        return version
    kind = "version" if isinstance(target, int) else "alias"
    numbers = ", ".join(map(str, version_numbers(session, ensemble)[-20:]))
    raise NotFoundError(f"{ensemble.name} has no {kind} {target}; its versions are {numbers}")


def find_member(session: Session, member_id: str) -> MemberRow:
    if member := session.get(MemberRow, member_id):
        return member
    raise NotFoundError(f"there is no member with the id {member_id[:80]!r}")


def version_numbers(session: Session, ensemble: EnsembleRow) -> list[int]:
    query = select(VersionRow.number).filter_by(ensemble_id=ensemble.id)
    return sorted(session.scalars(query))


def aliases(session: Session, ensemble: EnsembleRow) -> dict[str, int]:
    query = select(AliasRow.name, VersionRow.number).join(VersionRow)
    return dict(session.execute(query.where(AliasRow.ensemble_id == ensemble.id)).all())


def alias_moves(session: Session, ensemble: EnsembleRow) -> list[AliasMoveRow]:
    query = select(AliasMoveRow).filter_by(ensemble_id=ensemble.id).order_by(AliasMoveRow.id)
    return list(session.scalars(query))


def expect_alias(session: Session, name: str, alias: str, expected: int | None) -> None:
    """Raise unless the alias points at the version `expected`. 0 stands for none."""
    found = aliases(session, find_ensemble(session, name)).get(alias, 0)
    if expected not in (None, found):
        now, then = (f"version {number}" if number else "unset" for number in (found, expected))
        raise ConflictError(f"{name}@{alias} is {now}, not {then} as expected; it was not moved")


def rollback_target(session: Session, name: str, alias: str) -> int:
    ensemble = find_ensemble(session, name)
    history: list[int] = []
    for move in (each for each in alias_moves(session, ensemble) if each.alias == alias):
        while move.rollback and history and history.pop() != move.version:
            pass
        history.append(move.version)
    others = set(version_numbers(session, ensemble)) - set(history[-1:])
    if earlier := [number for number in history if number in others]:
        return earlier[-1]
    raise ConflictError(f"{name}@{alias} has no earlier version to go back to")


def comparisons(session: Session, ensemble: EnsembleRow) -> list[PairedComparison]:
    other = aliased(VersionRow)
    query = (
        select(ComparisonRow, VersionRow.number, EnsembleRow.name, other.number)
        .join(VersionRow, VersionRow.id == ComparisonRow.version_id)
        .join(other, other.id == ComparisonRow.other_id)
        .join(EnsembleRow, EnsembleRow.id == other.ensemble_id)
        .where(VersionRow.ensemble_id == ensemble.id)
        .order_by(VersionRow.number, other.id)
    )
    found = []
    for row, number, other_name, other_number in session.execute(query):
        counts = PairedCounts(row.images, row.gained, row.lost)
        better = PairedCounts(row.images, row.lost, row.gained).is_clearly_worse
        found.append(
            PairedComparison(
                version=number,
                against=str(Reference(other_name, other_number)),
                **counts._asdict(),
                p_value=counts.p_value,
                verdict="worse" if counts.is_clearly_worse else "better" if better else "unclear",
            )
        )
    return found


def placements(session: Session, name: str) -> dict[str, str]:
    query = select(PlacementRow.file_hash, PlacementRow.part).join(EnsembleRow)
    return dict(session.execute(query.where(EnsembleRow.name == name)).all())


def read_manifest(row: VersionRow) -> Manifest:
    with validating(f"cannot read the manifest of version {row.number}"):
        return Manifest.model_validate_json(row.manifest)


def own_files(manifest: str) -> tuple[list[str], str | None]:
    """Those that no member names, and the private `groups`.

    Nothing is validated, so any version can still be deleted.
    """
    fields = json.loads(manifest)
    shared = fields.get("fitted_from"), (fields.get("detector") or {}).get("sha256")
    return [digest for digest in shared if digest], fields.get("groups")


def read_member(row: MemberRow) -> Member:
    with validating(f"cannot read the description of member {row.id}"):
        return Member.model_validate_json(row.description)


def read_variant(row: VariantRow) -> Variant:
    with validating(f"cannot read the description of a {row.precision} variant"):
        return Variant.model_validate_json(row.description)


def set_variant(session: Session, version: VersionRow, variant: Variant) -> None:
    description = variant.model_dump_json()
    session.merge(
        VariantRow(version_id=version.id, precision=variant.precision, description=description)
    )


def all_members(session: Session) -> list[Member]:
    return [read_member(row) for row in session.scalars(select(MemberRow).order_by(MemberRow.id))]


def read_entry(session: Session, name: str) -> EnsembleEntry:
    ensemble = find_ensemble(session, name)
    versions = select(VersionRow).filter_by(ensemble_id=ensemble.id).order_by(VersionRow.number)
    rollback_version = None
    with contextlib.suppress(ConflictError):
        rollback_version = rollback_target(session, name, LIVE)
    return EnsembleEntry(
        name=name,
        aliases=aliases(session, ensemble),
        versions=[read_manifest(row) for row in session.scalars(versions)],
        history=[
            AliasMove(
                alias=move.alias,
                version=move.version,
                rollback=move.rollback,
                moved_at=move.moved_at.replace(tzinfo=UTC),
            )
            for move in alias_moves(session, ensemble)
        ],
        rollback_version=rollback_version,
        comparisons=comparisons(session, ensemble),
    )


def ensure_ensemble(session: Session, name: str) -> EnsembleRow:
    row = session.scalar(select(EnsembleRow).filter_by(name=name))
    if row is None:
        session.add(row := EnsembleRow(name=name, last_version=0))
        session.flush()
    return row


def ensure_member(session: Session, member: Member) -> MemberRow:
    row = session.get(MemberRow, member.id)
    if row is None:
        row = MemberRow(id=member.id, description=member.model_dump_json(), standalone=False)
        session.add(row)
    return row


def move_alias(session: Session, version: VersionRow, alias: str, *, rollback: bool) -> None:
    session.merge(AliasRow(ensemble_id=version.ensemble_id, name=alias, version_id=version.id))
    session.add(
        AliasMoveRow(
            ensemble_id=version.ensemble_id,
            alias=alias,
            version=version.number,
            rollback=rollback,
            moved_at=datetime.now(UTC).replace(tzinfo=None),
        )
    )


def save_placements(session: Session, ensemble: EnsembleRow, splits: Mapping[str, str]) -> None:
    known = placements(session, ensemble.name) if splits else {}
    changed = [
        {"ensemble_id": ensemble.id, "file_hash": file_hash, "part": part}
        for file_hash, part in splits.items()
        if known.get(file_hash) != part
    ]
    if new := [row for row in changed if row["file_hash"] not in known]:
        session.execute(insert(PlacementRow), new)
    if moved := [row for row in changed if row["file_hash"] in known]:
        session.execute(update(PlacementRow), moved)
