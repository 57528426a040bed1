"""The catalog: a checked copy of what the log says, in SQLite or PostgreSQL."""
