"""Looking after a repository: gc, verify, recover, and the upgrade from format 1."""
