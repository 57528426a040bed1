"""What a vault says about runs: refs, checkpoints, retention and events.

Start with `checkpoints.py`.
"""
