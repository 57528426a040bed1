"""The repositories that one server serves: the root's, and one for each project.

Start with `service.py`.
"""
