"""The folders of transformers, PEFT, diffusers and sentence-transformers.

`read_folder.py` imports one. For an export, `find_weights.py` finds the state dict in a tree, and
`conventions.py` names its tensors and files as the library expects. It then has `library_check.py`
or, on a server, `known_misfits.py` check every weight against the config.
"""
