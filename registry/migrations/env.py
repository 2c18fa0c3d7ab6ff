"""Alembic's entry point. It runs inside the transaction that `Database` opened."""

from alembic import context

from polyvote.registry.tables import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    render_as_batch=True,
)
context.run_migrations()
