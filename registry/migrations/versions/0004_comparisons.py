"""How two versions did on the same images."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    versions = (
        sa.Column(
            name, sa.Integer(), sa.ForeignKey("versions.id", ondelete="CASCADE"), primary_key=True
        )
        for name in ("version_id", "other_id")
    )
    counts = (
        sa.Column(name, sa.Integer(), nullable=False) for name in ("images", "gained", "lost")
    )
    op.create_table("comparisons", *versions, *counts)
