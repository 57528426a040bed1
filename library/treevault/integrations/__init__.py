"""Hooks for Lightning, the Hugging Face Trainer, torchtitan and DCP.

Each hook imports its own framework, and this package imports none. Start with `destination.py`,
which says what a training's start does to its run.
"""
