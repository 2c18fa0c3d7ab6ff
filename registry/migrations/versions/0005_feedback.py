"""Images that people have labelled, or are asked to."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    owner = sa.ForeignKey("ensembles.id", ondelete="CASCADE")
    op.create_table(
        "feedback",
        sa.Column("ensemble_id", sa.Integer(), owner, primary_key=True),
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("label", sa.Text()),
        sa.Column("size_bytes", sa.Integer(), nullable=False),
        sa.Column("received_at", sa.DateTime(), nullable=False),
        sa.Column("description", sa.Text(), nullable=False),
    )
