"""The first format. No file is older, and a new one is made straight from `schema`, so there is nothing to do."""

revision = "0001"
down_revision = None
