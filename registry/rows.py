"""Between the product's records and the tables' rows, inside a transaction."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from polyvote.common.records import Record, validating
from polyvote.models.manifest import Manifest, Member
from polyvote.models.variants import Variant
from polyvote.registry import queries
from polyvote.registry.tables import (
    AliasMoveRow,
    AliasRow,
    EnsembleRow,
    MemberRow,
    PlacementRow,
    VariantRow,
    VersionRow,
)


class AliasMove(Record):
    alias: str
    version: int
    rollback: bool
    moved_at: datetime


class EnsembleEntry(Record):
    name: str
    aliases: dict[str, int]
    versions: list[Manifest]
    history: list[AliasMove]


def read_manifest(row: VersionRow) -> Manifest:
    with validating(f"cannot read the manifest of version {row.number}"):
        return Manifest.model_validate_json(row.manifest)


def own_files(manifest: str) -> set[str]:
    """Those that are no member's. Nothing is validated, so any version can still be deleted."""
    fields = json.loads(manifest)
    return {digest for digest in (fields.get("fitted_from"), fields.get("groups")) if digest}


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
    ensemble = queries.find_ensemble(session, name)
    versions = select(VersionRow).filter_by(ensemble_id=ensemble.id).order_by(VersionRow.number)
    return EnsembleEntry(
        name=name,
        aliases=queries.aliases(session, ensemble),
        versions=[read_manifest(row) for row in session.scalars(versions)],
        history=[
            AliasMove(
                alias=move.alias,
                version=move.version,
                rollback=move.rollback,
                moved_at=move.moved_at.replace(tzinfo=UTC),
            )
            for move in queries.alias_moves(session, ensemble)
        ],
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


def remember_placements(
    session: Session, ensemble: EnsembleRow, placements: Mapping[str, str]
) -> None:
    known = queries.placements(session, ensemble.name) if placements else {}
    changed = [
        {"ensemble_id": ensemble.id, "file_hash": file_hash, "part": part}
        for file_hash, part in placements.items()
        if known.get(file_hash) != part
    ]
    if new := [row for row in changed if row["file_hash"] not in known]:
        session.execute(insert(PlacementRow), new)
    if moved := [row for row in changed if row["file_hash"] in known]:
        session.execute(update(PlacementRow), moved)
