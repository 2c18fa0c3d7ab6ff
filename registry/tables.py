"""The database's tables. A change here needs a migration in `migrations/versions`."""

from datetime import datetime

from sqlalchemy import Column, ForeignKey, MetaData, String, Table, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Base(DeclarativeBase):
    # SQLite can alter only those constraints that have names.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_name)s",
        }
    )


def _owner(column: str) -> ForeignKey:
    return ForeignKey(column, ondelete="CASCADE")


memberships = Table(
    "memberships",
    Base.metadata,
    Column("version_id", _owner("versions.id"), primary_key=True),
    Column("member_id", ForeignKey("members.id"), primary_key=True, index=True),
)


class IdentityRow(Base):
    """There is exactly one."""

    __tablename__ = "identity"

    id: Mapped[str] = mapped_column(String(32), primary_key=True)
    """Names the registry's folders, so that no other registry deletes a file that both hold."""
    store_id: Mapped[str | None] = mapped_column("claim", String(32))
    """Also written in the remote store that has a shared registry's files."""


class DeletedProbesRow(Base):
    """Tells other machines to remove their copies, which may be the only ones."""

    __tablename__ = "deleted_probes"

    digest: Mapped[str] = mapped_column(String(64), primary_key=True)


class EnsembleRow(Base):
    __tablename__ = "ensembles"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(64), unique=True)
    last_version: Mapped[int]
    """Counts on past deleted versions, so that a number never means two things."""


class MemberRow(Base):
    __tablename__ = "members"

    id: Mapped[str] = mapped_column(String(16), primary_key=True)
    description: Mapped[str] = mapped_column(Text)
    standalone: Mapped[bool]
    """Uploaded by itself, so it stays when the last version that uses it goes."""


class VersionRow(Base):
    __tablename__ = "versions"
    # Ids are never used again, so a version that is deleted and imported anew is loaded anew.
    __table_args__ = (UniqueConstraint("ensemble_id", "number"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    ensemble_id: Mapped[int] = mapped_column(_owner("ensembles.id"))
    number: Mapped[int]
    manifest: Mapped[str] = mapped_column(Text)
    probes: Mapped[str | None] = mapped_column(String(64))
    members: Mapped[list[MemberRow]] = relationship(secondary=memberships)
    variants: Mapped[list[VariantRow]] = relationship(cascade="all, delete-orphan")


class VariantRow(Base):
    __tablename__ = "variants"

    version_id: Mapped[int] = mapped_column(_owner("versions.id"), primary_key=True)
    precision: Mapped[str] = mapped_column(String(16), primary_key=True)
    description: Mapped[str] = mapped_column(Text)


class ComparisonRow(Base):
    """The latest paired comparison of two versions, kept once for each as the first."""

    __tablename__ = "comparisons"

    version_id: Mapped[int] = mapped_column(_owner("versions.id"), primary_key=True)
    other_id: Mapped[int] = mapped_column(_owner("versions.id"), primary_key=True)
    images: Mapped[int]
    gained: Mapped[int]
    lost: Mapped[int]


class AliasRow(Base):
    __tablename__ = "aliases"

    ensemble_id: Mapped[int] = mapped_column(_owner("ensembles.id"), primary_key=True)
    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    version_id: Mapped[int] = mapped_column(_owner("versions.id"))


class AliasMoveRow(Base):
    __tablename__ = "alias_moves"

    id: Mapped[int] = mapped_column(primary_key=True)
    ensemble_id: Mapped[int] = mapped_column(_owner("ensembles.id"), index=True)
    alias: Mapped[str] = mapped_column(String(64))
    version: Mapped[int]
    rollback: Mapped[bool]
    moved_at: Mapped[datetime]
    """In UTC."""


class PlacementRow(Base):
    """The split that an image went to, so that it goes there again when the data set grows."""

    __tablename__ = "placements"

    ensemble_id: Mapped[int] = mapped_column(_owner("ensembles.id"), primary_key=True)
    file_hash: Mapped[str] = mapped_column(String(64), primary_key=True)
    part: Mapped[str] = mapped_column(String(16))


class FeedbackRow(Base):
    __tablename__ = "feedback"

    ensemble_id: Mapped[int] = mapped_column(_owner("ensembles.id"), primary_key=True)
    digest: Mapped[str] = mapped_column(String(64), primary_key=True)
    label: Mapped[str | None] = mapped_column(Text)
    """None in the review queue."""
    size_bytes: Mapped[int]
    received_at: Mapped[datetime]
    """In UTC."""
    description: Mapped[str] = mapped_column(Text)
