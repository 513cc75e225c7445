"""Check a user's own model against the reference."""
