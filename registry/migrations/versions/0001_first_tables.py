"""Ensembles, versions, members, aliases and splits."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _owner(name: str, table: str, *, primary_key: bool = False) -> sa.Column[int]:
    key = sa.ForeignKey(f"{table}.id", ondelete="CASCADE")
    return sa.Column(name, sa.Integer(), key, nullable=False, primary_key=primary_key)


def upgrade() -> None:
    op.create_table(
        "ensembles",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("name", sa.String(64), nullable=False, unique=True),
        sa.Column("last_version", sa.Integer(), nullable=False),
    )
    op.create_table(
        "members",
        sa.Column("id", sa.String(16), primary_key=True),
        sa.Column("description", sa.Text(), nullable=False),
        sa.Column("standalone", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "versions",
        sa.Column("id", sa.Integer(), primary_key=True),
        _owner("ensemble_id", "ensembles"),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("manifest", sa.Text(), nullable=False),
        sa.Column("probes", sa.String(64)),
        sa.UniqueConstraint("ensemble_id", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "memberships",
        _owner("version_id", "versions", primary_key=True),
        sa.Column("member_id", sa.String(16), sa.ForeignKey("members.id"), primary_key=True),
    )
    op.create_index("ix_memberships_member_id", "memberships", ["member_id"])
    op.create_table(
        "aliases",
        _owner("ensemble_id", "ensembles", primary_key=True),
        sa.Column("name", sa.String(64), primary_key=True),
        _owner("version_id", "versions"),
    )
    op.create_table(
        "alias_moves",
        sa.Column("id", sa.Integer(), primary_key=True),
        _owner("ensemble_id", "ensembles"),
        sa.Column("alias", sa.String(64), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("rollback", sa.Boolean(), nullable=False),
        sa.Column("moved_at", sa.DateTime(), nullable=False),
    )
    op.create_index("ix_alias_moves_ensemble_id", "alias_moves", ["ensemble_id"])
    op.create_table(
        "placements",
        _owner("ensemble_id", "ensembles", primary_key=True),
        sa.Column("file_hash", sa.String(64), primary_key=True),
        sa.Column("part", sa.String(16), nullable=False),
    )
