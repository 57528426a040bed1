"""The manifest: the JSON that lists a checkpoint's tree, arrays and files.

Start with `content.py`.
"""
