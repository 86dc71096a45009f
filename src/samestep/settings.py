"""The resolved config, as every layer below Hydra sees it."""

from collections.abc import Mapping
from typing import Any


class Settings(dict[str, Any]):
    """A nested dict whose keys also read as attributes: `config.data.root`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({k: Settings(v) if isinstance(v, Mapping) else v for k, v in values.items()})

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"the config has no key {key!r} beside {', '.join(self)}") from None

    def plain(self) -> dict[str, Any]:
        """A copy made of ordinary dicts, as checkpoints and YAML need."""
        return {k: v.plain() if isinstance(v, Settings) else v for k, v in self.items()}

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        values: dict[str, Any] = {}
        for key, value in self.items():
            if isinstance(value, Settings):
                values.update({f"{key}.{inner}": v for inner, v in value.flat().items()})
            else:
                values[key] = value
        return values

    def replace(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with these dotted keys set."""
        values = self.plain()
        for dotted, value in changes.items():
            *parents, key = dotted.split(".")
            node = values
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = value
        return Settings(values)
