"""Variants of a version, such as int8."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    owner = sa.ForeignKey("versions.id", ondelete="CASCADE")
    op.create_table(
        "variants",
        sa.Column("version_id", sa.Integer(), owner, primary_key=True),
        sa.Column("precision", sa.String(16), primary_key=True),
        sa.Column("description", sa.Text(), nullable=False),
    )
