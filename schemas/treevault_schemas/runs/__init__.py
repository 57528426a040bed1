"""The values that describe runs: refs, checkpoints, labels, retention, the trash and events.

Start with `checkpoints.py`. Each dataclass is the one definition of its fields:
`json/dataclasses.py` derives its JSON, and `api.py` its part of the OpenAPI document.
"""
