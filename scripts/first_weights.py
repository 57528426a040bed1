"""Print library/treevault/exchange/first_weights.json for the installed transformers and diffusers.

An export checks a state dict's names against that table, since it may not build a model from a
stored config. Run this when those libraries add models. It takes a few minutes.
"""

import json
import os
import warnings
from collections import defaultdict
from contextlib import suppress

os.environ["HF_HUB_OFFLINE"] = "1"
warnings.simplefilter("ignore")


def first_weight(model) -> str:
    """Name a weight that no option of the config removes: the first one of a plain layer."""
    return next(name for name, _ in model.named_parameters() if name.endswith(".weight"))


def shallow(config):
    """Cut the stacks of layers short, which leaves the first weight as it is and saves time."""
    for name, value in vars(config).items():
        if hasattr(value, "model_type"):
            shallow(value)
        elif name.endswith(("_layers", "n_layer")) and type(value) is int and value > 1:
            setattr(config, name, 1)
    return config


def transformers_models():
    import transformers
    from transformers.models.auto import modeling_auto

    transformers.logging.set_verbosity(100)
    classes = defaultdict(set)
    for title, table in vars(modeling_auto).items():
        for kind, names in table.items() if title.endswith("_MAPPING_NAMES") else ():
            classes[kind].update([names] if isinstance(names, str) else names)
    for kind, names in classes.items():
        for name in sorted(name for name in names if not name.endswith("Config")):
            for prepare in (shallow, lambda config: config):
                with suppress(Exception):  # Some models have no usable default config.
                    cls = getattr(transformers, name)
                    yield kind, cls(prepare(cls.config_class()))
                    break


def diffusers_models():
    import diffusers.models

    for name in dir(diffusers.models):
        with suppress(Exception):
            if issubclass(cls := getattr(diffusers.models, name), diffusers.ModelMixin):
                yield name, cls()


def main() -> None:
    import torch

    found = defaultdict(set)
    with torch.device("meta"):
        for models in (transformers_models(), diffusers_models()):
            for kind, model in models:
                with suppress(StopIteration):
                    found[kind].add(first_weight(model))
    families = defaultdict(list)
    for kind, names in sorted(found.items()):
        families[" ".join(sorted(names))].append(kind)
    table = {" ".join(kinds): names for names, kinds in families.items() if names}
    print(json.dumps(table, indent=0))


if __name__ == "__main__":
    main()
