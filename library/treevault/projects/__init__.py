"""A service's projects: the repositories below a root, on its files or through its server.

`registry.py` is the root's list of them. `whole_service.py` copies and verifies them with the root.
"""
