"""Other tools' files and folders, in and out.

Start at `importing.py` and `exporting.py`. `detect.py` and `step_folders.py` tell what a source
is, and `folder.py` plans the folder that a checkpoint stands for. Each tool's own knowledge is in
`models/` (Hugging Face), `pickles/` (torch, DCP, DeepSpeed) and `jax_tools/` (Orbax, flax).
"""
