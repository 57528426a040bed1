"""The HTTP server: thin routes over a repository.

`serve.py` starts the workers, and `app.py` builds each worker's app. A request passes through
`http/middleware.py`, then `auth/`, and then reaches one of the `routes/`.
"""
