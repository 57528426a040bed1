"""Chunks: how arrays are cut, named by hash, compressed, patched and read back.

Start with `chunk.py`.
"""
