"""The HTTP server: thin routes over a repository."""
