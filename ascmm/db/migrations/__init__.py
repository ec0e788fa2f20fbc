"""Every change of format, as a numbered Alembic migration."""
