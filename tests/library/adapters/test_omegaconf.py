import itertools
from pathlib import Path

import pytest
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ReadonlyConfigError


def config():
    model = {"lr": "${lr}", "sizes": [1, {"n": "${...depth}"}], "depth": 2, "todo": "???"}
    return OmegaConf.create({"lr": 0.1, "model": model, "data": {"root": Path("/d"), 3: None}})


def test_a_config_keeps_its_interpolations_and_its_class_is_a_value(local):
    local.save("run", {"config": config(), "type": DictConfig})
    loaded = local.load("run")
    assert loaded["type"] is type(loaded["config"]) is DictConfig
    assert OmegaConf.to_container(loaded["config"]) == OmegaConf.to_container(config())
    loaded["config"].lr = 0.5
    assert loaded["config"].model.lr == 0.5


def test_a_part_of_a_config_takes_its_root_along_only_if_it_interpolates(local):
    local.save("run", [config().model, config().model.sizes, config().data])
    model, sizes, data = local.load("run")
    assert (model.lr, sizes[1].n, data) == (0.1, 2, config().data)
    assert "model" not in repr(local.inspect("run").leaves["[2]"].data)


def test_a_config_keeps_its_flags(local):
    saved = config()
    OmegaConf.set_struct(saved, True)
    OmegaConf.set_readonly(saved.data, True)
    local.save("run", saved)
    loaded = local.load("run", like=OmegaConf.create())
    with pytest.raises(ConfigAttributeError):
        loaded.model.new = 1
    with pytest.raises(ReadonlyConfigError):
        loaded.data.root = "other"
    with open_dict(loaded):
        loaded.model.new = 1


@pytest.mark.filterwarnings("ignore:.*register_new_resolver")
def test_no_resolver_runs_and_a_cached_one_keeps_its_answer(local):
    calls = itertools.count()
    OmegaConf.register_new_resolver("tick", lambda _: next(calls), use_cache=True, replace=True)
    saved = OmegaConf.create({"read": "${tick:a}", "unread": "${tick:b}"})
    assert saved.read == 0
    local.save("run", saved)
    assert local.load("run").read == 0
    assert next(calls) == 1
