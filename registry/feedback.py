"""Feedback: images that people have given their right label, and the queue of those to review.

The files are users' images, so they are kept as probes are: privately, and only while a row names
them. A row with no label is in the review queue.
"""

import json
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from polyvote.common.errors import ConflictError, NotFoundError
from polyvote.common.files import hash_bytes
from polyvote.common.records import Digest, Record
from polyvote.registry import queries
from polyvote.registry.database import Database
from polyvote.registry.storage import Storage
from polyvote.registry.tables import EnsembleRow, FeedbackRow

MAX_FEEDBACK_IMAGES = 20_000
_MIN_ID_LENGTH = 8


class FeedbackFullError(ConflictError):
    """An ensemble has as much feedback as it may."""

    code = "feedback_full"


class Answer(Record):
    """What the ensemble said of an image."""

    version: int
    label: str
    confidence: float
    review_reasons: tuple[str, ...] = ()


class Submission(Record):
    filename: str = Field(description="As it was given.")
    sender: str | None = Field(None, description="Who gave the label.")
    answer: Answer


class Feedback(Submission):
    id: Digest = Field(description="The SHA-256 hash of the file.")
    label: str | None = Field(description="The right one. Null while the image awaits review.")
    size_bytes: int
    received_at: datetime


class FeedbackStore:
    def __init__(self, database: Database, storage: Storage) -> None:
        self._database, self._storage = database, storage

    def entries(self, name: str, *, queued: bool | None = False) -> list[Feedback]:
        """The labelled images, the `queued` ones, or with None both. The oldest come first."""
        with self._database.read_session() as session:
            return [_read(row) for row in session.scalars(_rows(name, queued=queued))]

    def labels(self, name: str) -> set[str]:
        with self._database.read_session() as session:
            query = _rows(name, queued=False).order_by(None).with_only_columns(FeedbackRow.label)
            return set(filter(None, session.scalars(query.distinct())))

    def find(self, name: str, start: str) -> Feedback:
        """By its id, or by as much of its start as tells it from the others."""
        with self._database.read_session() as session:
            return _read(_find(session, name, start))

    def file(self, entry: Feedback) -> Path | None:
        """None if it is on another machine of a shared registry."""
        return self._storage.private_file(entry.id)

    def add(
        self, name: str, image: bytes, label: str, submission: Submission, *, max_bytes: int
    ) -> Feedback:
        """It replaces any earlier label of the same file, and takes it out of the queue."""
        digest = hash_bytes(image)
        with self._storage.write_lock():
            with self._database.read_session() as session:
                others = _rows(name, queued=False).where(FeedbackRow.digest != digest).subquery()
                total = func.coalesce(func.sum(others.c.size_bytes), 0)
                images, size = session.execute(select(func.count(), total)).one()
            if images >= MAX_FEEDBACK_IMAGES or size + len(image) > max_bytes:
                raise FeedbackFullError(
                    f"{name} may keep {MAX_FEEDBACK_IMAGES:,} images or {max_bytes >> 20:,} MB of "
                    "feedback (--max-feedback-mb); export it, and then delete some"
                )
            self._storage.put_private(image, digest)
            with self._database.write_session() as session:
                return _read(session.merge(_row(session, name, image, label, submission)))

    def enqueue(
        self, name: str, images: Mapping[bytes, Submission], *, max_images: int, max_bytes: int
    ) -> None:
        """The oldest make room. An image that is labelled or queued already stays as it is."""
        with self._storage.write_lock():
            for image in images:
                self._storage.put_private(image, hash_bytes(image))
            with self._database.write_session() as session:
                for image, submission in images.items():
                    row = _row(session, name, image, None, submission)
                    if not session.get(FeedbackRow, (row.ensemble_id, row.digest)):
                        session.add(row)
                for row in reversed(session.scalars(_rows(name, queued=True)).all()):
                    if max_images and row.size_bytes <= max_bytes:
                        max_images, max_bytes = max_images - 1, max_bytes - row.size_bytes
                    else:
                        self._storage.delete_feedback(session, row)

    def delete(self, name: str, ids: Collection[str]) -> int:
        """All of these, or none if one is not found. Returns how many there were."""
        with self._storage.write_lock(deleting=True), self._database.write_session() as session:
            rows = {_find(session, name, start) for start in ids}
            for row in rows:
                self._storage.delete_feedback(session, row)
        return len(rows)

    def clear(self, name: str, *, queued: bool | None) -> int:
        """Delete what `entries` would list. Returns how many there were."""
        with self._storage.write_lock(deleting=True), self._database.write_session() as session:
            rows = session.scalars(_rows(name, queued=queued)).all()
            for row in rows:
                self._storage.delete_feedback(session, row)
        return len(rows)


def _rows(name: str, *, queued: bool | None = None) -> Select[FeedbackRow]:
    """They outlast the name's last version, so they are found without one."""
    query = select(FeedbackRow).join(EnsembleRow).where(EnsembleRow.name == name)
    if queued is not None:
        query = query.where(FeedbackRow.label.is_(None) == queued)
    return query.order_by(FeedbackRow.received_at, FeedbackRow.digest)


def _find(session: Session, name: str, start: str) -> FeedbackRow:
    if len(start) >= _MIN_ID_LENGTH and start.isalnum():
        query = _rows(name).where(FeedbackRow.digest.startswith(start.lower())).limit(2)
        if len(rows := session.scalars(query).all()) == 1:
            return rows[0]
    raise NotFoundError(f"{name} has no feedback with the id {start[:80]!r}")


def _row(
    session: Session, name: str, image: bytes, label: str | None, submission: Submission
) -> FeedbackRow:
    return FeedbackRow(
        ensemble_id=queries.find_ensemble(session, name).id,
        digest=hash_bytes(image),
        label=label,
        size_bytes=len(image),
        received_at=datetime.now(UTC).replace(tzinfo=None),
        description=submission.model_dump_json(),
    )


def _read(row: FeedbackRow) -> Feedback:
    return Feedback(
        id=row.digest,
        label=row.label,
        size_bytes=row.size_bytes,
        received_at=row.received_at.replace(tzinfo=UTC),
        **json.loads(row.description),
    )
