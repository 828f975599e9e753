"""The speed of a generation."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for name in ("first_token_ms", "tokens_per_s"):
        op.add_column("runs", sa.Column(name, sa.Double))
