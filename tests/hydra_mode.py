"""Sparing Hydra the work that it repeats for each job. The real command lines of tests run without any of this."""

import copy
import io
import pickle
from functools import cache

from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf, _utils, base, grammar_parser

composed_mode, load_anew = Hydra.get_mode, OmegaConf.load


def get_mode(self, config_name, overrides):
    """Hydra composes each config twice, first only to read `hydra.mode`. Where no test sets that, once is enough."""
    if any("hydra" in override for override in overrides):
        return composed_mode(self, config_name, overrides)
    return None


def load(file):
    """Every file is still read, but a text that was parsed before is not parsed again."""
    if not isinstance(file, io.TextIOWrapper):
        return load_anew(file)
    text = file.read()
    if text not in parsed:
        file.seek(0)  # An error names the file.
        parsed[text] = pickle.dumps(load_anew(file))
    return pickle.loads(parsed[text])


def copy_metadata(self, memo):
    """Its other fields are types, keys and Booleans."""
    twin = object.__new__(type(self))
    resolved = copy.deepcopy(self.resolver_cache, memo) if self.resolver_cache else self.resolver_cache.copy()
    vars(twin).update(vars(self), flags=dict(self.flags), resolver_cache=resolved)
    return twin


parsed = {}
Hydra.get_mode = get_mode
OmegaConf.load = staticmethod(load)
base.Metadata.__deepcopy__ = copy_metadata
base.parse = _utils.parse = cache(grammar_parser.parse)
