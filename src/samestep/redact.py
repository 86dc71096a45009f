"""The one place that decides what of a config may be stored or shown.

The config that a job runs with holds its secrets. Whatever writes it passes it through `stored`, and every message
passes through `text`. A secret is a value under a secret's name, or the credentials in a URL. Once this process has
learnt one, it is also recognised under other names and within other texts.
"""

import operator
import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TextIO
from urllib.parse import unquote

HIDDEN = "***"
REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)[^{}]*\}")

# Names, in snake case. The last words decide, so that password_file, tokenizer and max_new_tokens are none.
SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secrets?|credentials?|api_?keys?|_pwd|(^|_)(auth|authorization|bearer|cookie)"
    r"|(^|db_|user_|ftp_|smtp_|proxy_)pass|^pwd|connection_string"
    r"|(access|secret|private|account|auth|licen[cs]e|encryption|signing|client|app|subscription|ssh)_?key(_id)?)$"
)
VOCABULARY_NAME = re.compile(
    r"(^|_)(pad|padding|eos|bos|eot|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special|image|audio|video"
    r"|prefix|suffix|placeholder|pool|pooling|lang|delimiter|separator)_token$"
)
RANDOM_LOOKING = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{16}")
SIGNATURE = re.compile(r"(^|_)(sig|signature|hmac)$")

# A password may hold an unescaped @ or /, but a port is no password.
LOGIN = re.compile(r"(?<=://)(?P<user>[^\s/:\[]*):(?!\d+[/,?])(?P<password>(?:(?!://)[^\s])*?)@(?![^\s/?,]*@)")
LONE_TOKEN = re.compile(r"(?:(?<=http://)|(?<=https://))(?P<token>[^\s/:@?,]+)@")
QUERY = re.compile(r"(?P<address>://[^\s?]*)\?(?P<query>[^\s#'\"<>\]]*?)(?=[.,:;)]*(?:[\s#'\"<>\]]|$)|,\w+://)")
PART = re.compile(r"(?<![\w-])(?P<name>[\w-]+)=['\"]?(?P<value>[^\s,;'\"$\[{][^\s,;'\"]*)")
ASSIGNMENTS = (
    PART,
    re.compile(r"[{,] ?['\"]?(?P<name>[\w-]+)['\"]?: ?['\"]?(?P<value>[^\s,'\"$\[{][^,'\"}\n]*)(?=[,'\"}])"),
    re.compile(r"(?m)^ +(?P<name>[\w-]+): (?P<value>(?!null$|true$|false$|'\*)[^\s$].*)$"),  # YAML
)
SHORTEST = 6  # characters. A shorter secret is hidden under its name, but not searched for.

learnt: dict[str, str] = {}  # each secret, and what is stored in its place


def is_secret(name: object, value: str) -> bool:
    """Under `token` and `key` the value counts too: models have tokens of their own, and columns have keys."""
    name = _snake_case(str(name))
    if not value:
        return False
    if SECRET_NAME.search(name):
        return True
    if name.endswith("token"):
        return len(value) >= SHORTEST and value[0] not in "<[" and not VOCABULARY_NAME.search(name)
    return name.endswith("key") and bool(RANDOM_LOOKING.search(value))


def learn(values: Any) -> None:
    """Remember the secrets among settings, nested or under dotted keys. They may still hold ${oc.env:...}."""
    for name, value in leaves(values):
        if isinstance(value, str):
            _learn_text(name, value)
        elif type(value) is int and value >= 1000 and SECRET_NAME.search(_snake_case(name)):
            learnt.setdefault(str(value), HIDDEN)  # Hydra reads the password 123456 as a number.


def learn_stored(values: Any) -> None:
    """As `learn`, for settings from a file that may be someone else's. The environment is not read for those."""
    learn(map_leaves(values, lambda _, value: None if is_withheld(value) else value))


def learn_arguments(arguments: list[str]) -> None:
    """Before Hydra has read them, because its errors quote them."""
    for argument in arguments:
        name, _, value = argument.partition("=")
        if not value.isdigit():
            _learn_text(_inner_name("", name), value.strip("'\""))


def learn_environment() -> None:
    """Libraries read tokens and proxies' addresses from there, and may quote them in an error."""
    for name, value in os.environ.items():
        _learn_urls(value)
        if name != "PWD" and is_secret(name, value) and len(value) >= 12 and _is_distinctive(value):
            learnt.setdefault(value, f"${{oc.env:{name}}}")


def stored(values: Any) -> Any:
    """Settings as they may be written. What came from the environment is ${oc.env:NAME} again."""
    return map_leaves(values, stored_value)


def stored_value(name: str, value: Any) -> Any:
    if type(value) is int and str(value) in learnt and is_secret(name, str(value)):
        return learnt[str(value)]
    if not isinstance(value, str) or name == "_target_":
        return value
    if not is_secret(name, value):
        is_from_the_environment = len(value) >= SHORTEST and learnt.get(value, HIDDEN) != HIDDEN
        return learnt[value] if is_from_the_environment else _without_learnt(value)
    if REFERENCE.search(value):
        return value
    scheme, _, rest = value.partition(" ")
    if scheme in ("Bearer", "Basic", "Token") and learnt.get(rest, HIDDEN) != HIDDEN:
        return f"{scheme} {learnt[rest]}"
    return learnt.get(value, HIDDEN)


def stored_data(values: Any) -> Any:
    """As `stored`, where names say nothing: a task's card may hold a vocabulary with the word `password`."""
    return map_leaves(values, lambda _, value: _without_learnt(value) if isinstance(value, str) else value)


def stored_change(record: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of a run's `changes`, which an earlier release may have written."""
    name = record["what"]
    learn_stored({name: [record["was"], record["now"]]})
    return {**record, **{side: stored({name: record[side]})[name] for side in ("was", "now")}}


def comparable(values: Any) -> Any:
    """Settings in which one secret equals another, because a rotated password does not make another run."""

    def blank(name: str, value: Any) -> Any:
        value = stored_value(name, value)
        if not isinstance(value, str):
            return value
        return HIDDEN if is_withheld(value) and is_secret(name, "a secret") else REFERENCE.sub(HIDDEN, value)

    learn_stored(values)
    return map_leaves(values, blank)


def is_withheld(value: Any) -> bool:
    """Whether `stored` has put this value in the place of a secret."""
    return isinstance(value, str) and (value == HIDDEN or bool(REFERENCE.search(value)))


def urls(message: str) -> str:
    """With each URL's login, signed query and secret parameters left out."""
    if "://" not in message:
        return message
    return QUERY.sub(_without_secret_parameters, LONE_TOKEN.sub("", LOGIN.sub("", message)))


def text(message: str) -> str:
    """A message as it may be shown or logged."""
    message = urls(message)
    for secret in sorted(learnt, key=len, reverse=True):
        if len(secret) >= SHORTEST:
            message = message.replace(secret, HIDDEN)
    for pattern in ASSIGNMENTS:
        message = pattern.sub(_without_value, message)
    return message


def override(argument: str) -> str:
    """One key=value of a command line."""
    name, equals, value = argument.partition("=")
    key, bare = _inner_name("", name), value.strip("'\"")
    if bare not in ("null", "true", "false") and is_secret(key, bare):
        return f"{name}={stored_value(key, bare)}"
    return name + equals + text(value) if equals else text(argument)


def mask(*streams: TextIO) -> None:
    """Pass all that Python writes to these streams through `text`, also for handlers that hold them already."""
    for stream in streams:
        if not isinstance(stream.write, _Masked):
            stream.write = _Masked(stream.write)  # type: ignore[method-assign]


class _Masked:
    def __init__(self, write: Callable[[str], int]) -> None:
        self.write = write

    def __call__(self, message: str) -> int:
        self.write(text(message) if isinstance(message, str) else message)
        return len(message)


def map_leaves(values: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """`change` gets each single value with its name. All within a section such as `credentials` has that name.

    Where nothing changes, the very object is returned, so that it keeps its type.
    """
    if isinstance(values, Mapping | Namespace):
        before = dict(values) if isinstance(values, Mapping) else vars(values)
        after = {key: map_leaves(value, change, _inner_name(name, key)) for key, value in before.items()}
        if all(after[key] is before[key] for key in before):
            return values
        return after if isinstance(values, Mapping) else Namespace(**after)
    if type(values) in (list, tuple):
        members = [map_leaves(value, change, name) for value in values]
        return values if all(map(operator.is_, members, values)) else type(values)(members)
    return change(name, values)


def _inner_name(outer: str, key: object) -> str:
    """A dotted key counts as the sections that it names."""
    for part in str(key).split("."):
        if part == "_target_" or not SECRET_NAME.search(_snake_case(outer)):
            outer = part
    return outer


def leaves(values: Any) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    map_leaves(values, lambda name, value: found.append((name, value)))
    return found


@lru_cache(4096)
def _snake_case(name: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2])
    return re.sub(r"[\W_]+", "_", name).strip("_").lower()


def _learn_text(name: str, value: str) -> None:
    variables = REFERENCE.findall(value)
    for variable in variables:
        found = os.environ.get(variable, "")
        _learn_urls(found)
        is_named = is_secret(name, found) or _is_secret_variable(variable, found)
        if found and (is_named or _is_secret_variable(_snake_case(name), found)):
            learnt[found] = f"${{oc.env:{variable}}}"
    if "${" in value or value in (HIDDEN, "null", "true", "false"):
        return
    _learn_urls(value)
    for part in PART.finditer(urls(value)):  # of a connection string, such as "host=db password=..."
        if is_secret(part["name"], part["value"]):
            learnt.setdefault(part["value"], HIDDEN)
    if is_secret(name, value):
        learnt.setdefault(value, HIDDEN)
        learnt.setdefault(value.rpartition(" ")[2] or value, HIDDEN)  # after `Bearer`


def _learn_urls(value: str) -> None:
    if "://" not in value:
        return
    found = [login["password"] for login in LOGIN.finditer(value)] + LONE_TOKEN.findall(value)
    for url in QUERY.finditer(value):
        found += [content for name, content in _parameters(url["query"]) if _is_secret_parameter(name, content)]
    for secret in filter(None, found):
        learnt.setdefault(secret, HIDDEN)
        learnt.setdefault(unquote(secret), HIDDEN)


def _is_secret_variable(name: str, value: str) -> bool:
    """In the environment, a key is seldom a column's."""
    return name != "PWD" and (is_secret(name, value) or (name.upper().endswith("KEY") and _is_distinctive(value)))


def _is_distinctive(secret: str) -> bool:
    """Whether it is unlikely to be part of an innocent value, as the password `training` is of a path."""
    return len(secret) >= 16 or (len(secret) >= 8 and bool(re.search(r"\d", secret)) and not secret.isdigit())


def _without_learnt(value: str) -> str:
    shown = urls(value)
    for secret in sorted(learnt, key=len, reverse=True):
        if _is_distinctive(secret):
            shown = shown.replace(secret, learnt[secret])
    return value if shown == value else shown


def _parameters(query: str) -> list[tuple[str, str]]:
    return [part.partition("=")[::2] for part in query.split("&")]


def _is_secret_parameter(name: str, value: str) -> bool:
    name = _snake_case(name)
    return bool(SIGNATURE.search(name)) or name in ("key", "token", "jwt") or is_secret(name, value)


def _without_secret_parameters(url: re.Match[str]) -> str:
    """A signature covers the whole query, whose dates change with it."""
    parameters = _parameters(url["query"])
    if any(SIGNATURE.search(_snake_case(name)) for name, _ in parameters):
        return url["address"]
    kept = [f"{name}={value}" for name, value in parameters if not _is_secret_parameter(name, value)]
    if len(kept) == len(parameters):
        return url[0]
    return f"{url['address']}?{'&'.join(kept)}".removesuffix("?")


def _without_value(found: re.Match[str]) -> str:
    if found["value"].lower() in ("null", "none", "true", "false", "...") or found["value"].isdigit():
        return found[0]
    if not is_secret(found["name"], found["value"]):
        return found[0]
    return found[0][: found.start("value") - found.start()] + HIDDEN
