"""How a key is declared: once, in the `settings.py` of the package that reads it.

docs/reference/keys.md is made from those declarations.

pydantic converts and checks each value. A section is a dict rather than a pydantic model, because tasks keep keys
of their own in it, and hand it to libraries that take nothing else.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import Field, SkipValidation, TypeAdapter, ValidationError

# The text in each type is how errors and the manual describe it.
Count = Annotated[int, Field(strict=True, ge=1), "a whole number from 1 up"]
Whole = Annotated[int, Field(strict=True, ge=0), "a whole number from 0 up"]
Positive = Annotated[float, Field(strict=True, gt=0), "a positive number"]
Number = Annotated[float, Field(strict=True, ge=0), "a number from 0 up"]
Share = Annotated[float, Field(strict=True, gt=0, le=1), "a share above 0, up to 1.0"]
Probability = Annotated[float, Field(strict=True, ge=0, le=1), "a share from 0 to 1.0"]
Location = Annotated[str, Field(coerce_numbers_to_str=True), "a path"]  # It is made absolute, and needs no quoting.
Name = Annotated[str, SkipValidation, "a name"]  # It needs no quoting, and a task of your own may take any value.
Auto = Literal["auto"]
PLAIN_TYPES = {bool: "true or false", int: "a whole number", str: "a text", type(None): "null"}


class Rule(Enum):
    """What happens when a run is resumed with another value for a key."""

    FREE = "The new value takes effect. It changes no result, or only the layout, and a new layout is recorded."
    RECORDED = "The new value takes effect from the step at which the run resumes, and the change is recorded."
    REFUSED = "The resume stops with an error, unless you list the key in `resume.allow`."
    TRAINING = (
        "The resume stops with an error, unless you list the key in `resume.allow`. If you do, the best checkpoint "
        "is kept, because the key changes only training and not how the model is scored."
    )


FREE, RECORDED, REFUSED, TRAINING = Rule
_adapter = cache(TypeAdapter)
keys_read: set[tuple[type, str]] = set()  # by this process, each with its section's class: see config/unread.py


@dataclass
class Key:
    """One declaration. As an attribute of its section, it gives the key's value."""

    default: Any
    meaning: str
    rule: Rule | None
    only: str | None

    def __set_name__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.type = owner, name, owner.__annotations__[name]
        self.is_section = isinstance(self.type, type) and issubclass(self.type, Settings)

    def __get__(self, section: Any, owner: type) -> Any:
        if section is None:
            return self
        return section[self.name] if self.name in section else self.convert(self.default)

    def convert(self, value: Any) -> Any:
        """A wrong value is left as it is, because a stored config must open. `accepts` tells it apart."""
        if isinstance(value, Mapping):
            return self.type(value) if self.is_section else Settings(value)
        if not self.is_section:
            with contextlib.suppress(ValidationError):
                return _adapter(self.type).validate_python(value)
        return value

    def accepts(self, value: Any) -> bool:
        if self.is_section:
            return isinstance(value, Mapping)
        return _adapter(self.type).validator.isinstance_python(value)


def key(default: Any, meaning: str, rule: Rule | None = None, only: str | None = None) -> Any:
    """Declare a key. A checkpoint from before the key existed gets `default`, so that must keep the old behaviour.

    Without a `rule`, it has its section's. `only` says when it is read, as in "scheduler.name=step" or "command=eval".
    """
    return Key(default, meaning, rule, only)


def describe(annotation: Any) -> str:
    """The values of a type, in words."""
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return parts[-1] if isinstance(parts[-1], str) else describe(parts[0])
    if get_origin(annotation) is Literal:
        return " or ".join(map(str, parts))
    return " or ".join(map(describe, parts)) or PLAIN_TYPES.get(annotation, "a section of keys")


class Settings(dict[str, Any]):
    """A section of the resolved config: a dict whose keys also read as attributes, as in `config.data.root`."""

    _in_every_config = True  # False: its keys are there only if a config group, such as a task's file, sets them.
    _passed_on = False  # True: the keys that are not declared go to another library, which checks them.

    def __init__(self, values: Mapping[str, Any]) -> None:
        declared = self._keys()
        defaults = {name: own.default for name, own in declared.items() if own.owner._in_every_config}
        for name, value in {**defaults, **values}.items():
            if name in declared:
                self[name] = declared[name].convert(value)
            else:
                self[name] = Settings(value) if isinstance(value, Mapping) else value

    def __getitem__(self, name: str) -> Any:
        keys_read.add((type(self), name))
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        keys_read.add((type(self), name))
        return super().get(name, default)

    if not TYPE_CHECKING:  # mypy then reports a key that is not declared.

        def __getattr__(self, name: str) -> Any:
            if name not in self:
                raise AttributeError(f"the config has no key {name!r}. That section has: {', '.join(self)}")
            return self[name]

    @classmethod
    def _keys(cls) -> dict[str, Key]:
        return {name: own for part in cls.__mro__ for name, own in vars(part).items() if isinstance(own, Key)}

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

    def replace(self, changes: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys set."""
        values = self.plain()
        for dotted, value in changes.items():
            *parents, key = dotted.split(".")
            node = values
            for parent in parents:
                node = node.setdefault(parent, {})
            node[key] = value
        return type(self)(values)


class Options(Settings):
    _passed_on = True


class WithOwnKeys(Settings):
    """A section in which mypy lets a task read keys of its own."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def declarations(section: type[Settings], prefix: str = "") -> dict[str, Key]:
    """Every key and section below `section`, under its dotted name."""
    found = {}
    for name, own in section._keys().items():
        found[prefix + name] = own
        if own.is_section:
            found |= declarations(own.type, f"{prefix}{name}.")
    return found


def is_within(key: str, *names: str) -> bool:
    """Whether `key` is one of `names`, or lies in a section of that name."""
    return any(key == name or key.startswith(f"{name}.") for name in names)


def in_words(choices: str) -> str:
    """The values after the `=` of a key's `only`."""
    return {"None": "unset", "any": "set"}.get(choices, choices.replace("|", " or ").lower())
