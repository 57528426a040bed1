"""Functions for `vault.load(ref, into=…, transform=…)`, to copy and to adapt.

Each gets a path of the template, the lazy checkpoint and the template's array there. It returns
the values for that array, or None to load it as usual.
"""

import re

import numpy as np
import torch

from treevault import at


def larger_vocabulary(path, saved, target):
    """Give an embedding, its head and their optimizer's moments more rows."""
    if not re.search(r"\b(embed|head)\b", path) or at(saved, path).shape == target.shape:
        return None
    old = at(saved, path)[...]
    # New tokens start as the mean token, with no momentum. A second moment of zero would make their
    # first steps too large, since Adam's bias correction has worn off.
    row = torch.zeros_like(old[0]) if path.endswith("['exp_avg']") else old.mean(0)
    return torch.cat([old, row.expand(len(target) - len(old), *row.shape)])


def stack_layers(path, saved, target):
    """Load `layers_0`, `layers_1`, … into the one `layers` that a scan has."""
    if "['layers']" not in path:
        return None
    names = (path.replace("['layers']", f"['layers_{n}']") for n in range(target.shape[0]))
    return np.stack([at(saved, name) for name in names])


def unstack_layers(path, saved, target):
    """Load a scan's `layers` into `layers_0`, `layers_1`, …, reading one layer's slice each."""
    if layer := re.search(r"\['layers_(\d+)'\]", path):
        return at(saved, path.replace(layer[0], "['layers']"))[int(layer[1])]
    return None


def fuse_qkv(path, saved, target):
    """Load `q_proj`, `k_proj` and `v_proj` into one `qkv_proj`."""
    if "qkv_proj" not in path:
        return None
    return np.concatenate([at(saved, path.replace("qkv_proj", f"{name}_proj")) for name in "qkv"])


def flax_to_torch(path, saved, target):
    """Load flax's parameters into `track(module)`, whose submodules have the same names."""
    *modules, name = path[2:-2].split(".")
    layer = at(saved, ("params", *modules))
    if name == "bias":
        return layer["bias"]
    if "kernel" not in layer:
        return layer["scale" if "scale" in layer else "embedding"]
    kernel = np.asarray(layer["kernel"])  # flax has (…, in, out), and torch (out, in, …).
    return kernel.transpose(-1, -2, *range(kernel.ndim - 2))
