"""Look-ups inside a transaction. Each says what there is instead of what it cannot find."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from polyvote.common.errors import ConflictError, NotFoundError
from polyvote.common.records import Reference
from polyvote.registry.tables import (
    AliasMoveRow,
    AliasRow,
    EnsembleRow,
    IdentityRow,
    MemberRow,
    PlacementRow,
    VersionRow,
)

HOW_TO_TRAIN = "train one with `polyvote train DATA --name NAME`, or use `polyvote import`"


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
    trail: list[int] = []
    for move in (each for each in alias_moves(session, ensemble) if each.alias == alias):
        while move.rollback and trail and trail.pop() != move.version:
            pass
        trail.append(move.version)
    others = set(version_numbers(session, ensemble)) - set(trail[-1:])
    if earlier := [number for number in trail if number in others]:
        return earlier[-1]
    raise ConflictError(f"{name}@{alias} has no earlier version to go back to")


def placements(session: Session, name: str) -> dict[str, str]:
    query = select(PlacementRow.file_hash, PlacementRow.part).join(EnsembleRow)
    return dict(session.execute(query.where(EnsembleRow.name == name)).all())
