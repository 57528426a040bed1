"""What all routes share: URLs, request bodies, replies, downloads and errors.

Every request passes through `middleware.py` first.
"""
