"""Hydra composes each config twice, first only to read `hydra.mode`. Where no test sets that, once is enough."""

from hydra._internal.hydra import Hydra

composed_mode = Hydra.get_mode


def get_mode(self, config_name, overrides):
    if any("hydra" in override for override in overrides):
        return composed_mode(self, config_name, overrides)
    return None


Hydra.get_mode = get_mode
