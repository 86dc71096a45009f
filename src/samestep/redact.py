"""The one place that decides what of a config may be stored or shown.

The config that a job runs with holds its secrets. Whatever writes it passes it through `stored`, and every message
passes through `text`. A secret is a value under a secret's name, or the credentials in a URL. Once this process has
learnt one, it is also recognised under other names and within other texts.
"""

import contextlib
import io
import operator
import os
import pickle
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any, TextIO
from urllib.parse import unquote, urlsplit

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
LOGIN_TOKEN_NAME = re.compile(
    r"(^|(^|_)(access|o?auth|api|app|session|sas|bearer|refresh|id|jwt|csrf|security|secret|private|personal|client"
    r"|service|login|upload|deploy|webhook|bot|hf|hub|hugging_?face|git|gh|git_?hub|git_?lab|slack|telegram|discord"
    r"|wandb|mlflow|tracking|neptune|comet|kaggle|databricks|vault|aws|azure|openai)_?)token$"
)
# A name or a value that says whether or how to log in.
LOGIN_SWITCH = re.compile(
    r"(use|requires?|needs?|enable|disable|skip|no)_(auth|authorization|cookie|credentials?)=.*"
    r"|(\w+_)?(auth|credentials?)=(none|optional|required|auto|default|basic|digest|bearer|oauth2?|anonymous|on|off)"
)
LONG_RUN = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{16,}|[a-zA-Z]{24,}")
UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
SIGNATURE = re.compile(r"(^|_)(sig|signature|hmac)$")

# A password may hold an unescaped @ or /, but a port is no password. Nor is the repository in github://org:repo@main.
AFTER_SCHEME = r"(?<=://)(?<!github://)(?<!\bgit://)"
LOGIN = re.compile(AFTER_SCHEME + r"(?P<user>[^\s/:\[]*):(?!\d+[/,?])(?P<password>(?:(?!://)[^\s])*?)@(?![^\s/?,]*@)")
WHOLE_URL = re.compile(r"(?:\w+://\S*?::|\w+::)*[\w+.-]+://" + AFTER_SCHEME + r"(?P<rest>(?:(?!://).)*)")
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
ambient: dict[str, str] = {}  # Only the environment has these, and they may be part of an innocent setting by chance.


def is_secret(name: object, value: str) -> bool:
    """Under `token` and `key` the value counts too: models have tokens of their own, and columns have keys."""
    name = _snake_case(str(name))
    if not value:
        return False
    if SECRET_NAME.search(name):
        return not LOGIN_SWITCH.fullmatch(f"{name}={value.lower()}") or _looks_random(value)
    if _may_be_a_token(name, value):
        return bool(LOGIN_TOKEN_NAME.search(name)) or _looks_random(value)
    return name.endswith("key") and _looks_random(value)


def may_name_a_secret(name: str) -> bool:
    return is_secret(name, "a1B2c3D4e5F6g7H8")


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
        found = dict.fromkeys(_secrets_in_urls(value), HIDDEN)
        is_named = name != "PWD" and (is_secret(name, value) or _may_be_a_token(name, value))
        if is_named and len(value) >= 12 and not _is_path(value):
            found[value] = f"${{oc.env:{name}}}"
        for secret in filter(_is_distinctive, found):
            if _looks_random(secret):
                learnt.setdefault(secret, found[secret])
            else:
                ambient.setdefault(secret, found[secret])


def stored(values: Any) -> Any:
    """Settings as they may be written. What came from the environment is ${oc.env:NAME} again."""
    return map_leaves(values, stored_value)


def stored_value(name: str, value: Any) -> Any:
    if type(value) is int and str(value) in learnt and is_secret(name, str(value)):
        return learnt[str(value)]
    if value is None or isinstance(value, int | float) or name == "_target_":
        return value
    if not isinstance(value, str):
        return _stored_object(value)
    known = ambient | learnt
    if not is_secret(name, value):
        is_from_the_environment = len(value) >= SHORTEST and known.get(value, HIDDEN) != HIDDEN
        if is_from_the_environment:
            return known[value]
        return _without_learnt(value)
    if REFERENCE.search(value):
        return value
    scheme, _, rest = value.partition(" ")
    if scheme in ("Bearer", "Basic", "Token") and known.get(rest, HIDDEN) != HIDDEN:
        return f"{scheme} {known[rest]}"
    return known.get(value, HIDDEN)


def stored_data(values: Any) -> Any:
    """As `stored`, where names say nothing: a task's card may hold a vocabulary with the word `password`."""
    return map_leaves(values, lambda _, value: _without_learnt(value) if isinstance(value, str) else value)


def stored_change(record: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of a run's `changes`, without the secrets that it may hold."""
    name = record["what"]
    learn_stored({name: [record["was"], record["now"]]})
    return {**record, **{side: stored({name: record[side]})[name] for side in ("was", "now")}}


def comparable(values: Any) -> Any:
    """Settings in which one secret equals another, because a rotated password does not make another run."""

    def blank(name: str, value: Any) -> Any:
        value = stored_value(name, value)
        if not isinstance(value, str):
            return value
        if is_withheld(value) and may_name_a_secret(name):
            return HIDDEN
        return REFERENCE.sub(HIDDEN, value)

    learn_stored(values)
    return map_leaves(values, blank)


def is_withheld(value: Any) -> bool:
    """Whether `stored` has put this value in the place of a secret."""
    return isinstance(value, str) and (value == HIDDEN or bool(REFERENCE.search(value)))


def urls(message: str) -> str:
    """With each URL's login, signed query and secret parameters left out."""
    if "://" not in message:
        return message
    if login := _login_of_whole_url(message):
        message = message.replace(f"://{login}@", "://")
    return QUERY.sub(_without_secret_parameters, LONE_TOKEN.sub("", LOGIN.sub("", message)))


def text(message: str) -> str:
    """A message as it may be shown or logged."""
    for secret in sorted(ambient | learnt, key=len, reverse=True):
        if len(secret) >= SHORTEST:
            message = message.replace(secret, HIDDEN)
    message = urls(message)
    for pattern in ASSIGNMENTS:
        message = pattern.sub(_without_value, message)
    return message


def override(argument: str) -> str:
    """One key=value of a command line."""
    name, equals, value = argument.partition("=")
    key, bare = _inner_name("", name), value.strip("'\"")
    if bare not in ("null", "true", "false") and is_secret(key, bare):
        return f"{name}={stored_value(key, bare)}"
    if equals:
        return f"{name}={text(value)}"
    return text(argument)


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


class _SecretFinder(pickle.Pickler):
    """Pickle reaches all that a file would hold. Secrets, arrays and code are set aside, and not copied."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)  # as torch.save
        self.aside: list[Any] = []
        self.attributes: dict[int, Any] = {}  # what is stored for an attribute's value, by its id
        self.has_found = False

    def persistent_id(self, part: Any) -> int | None:
        if isinstance(part, str | int):
            kept = self.attributes.get(id(part), stored_data(part))
            if kept == part:
                return None
            self.has_found = True
        elif isinstance(part, type | FunctionType) or hasattr(type(part), "__array__"):
            kept = part
        else:
            self._note_attributes(getattr(part, "__dict__", {}))
            return None
        self.aside.append(kept)
        return len(self.aside) - 1

    def _note_attributes(self, attributes: Mapping[str, Any]) -> None:
        """A name within an attribute says less: it may be a word of a vocabulary."""
        for name, value in leaves(attributes):
            if isinstance(value, str | int):
                is_own, is_learnt = attributes.get(name) is value, str(value) in learnt
                if is_own and is_learnt and len(str(value)) >= SHORTEST:
                    self.attributes[id(value)] = learnt[str(value)]
                elif (is_own or is_learnt) and (kept := stored_value(name, value)) != value:
                    self.attributes[id(value)] = kept


def _stored_object(value: Any) -> Any:
    """An object that keeps a secret, such as a dataclass among hyperparameters, becomes a copy without it."""
    file = io.BytesIO()
    finder = _SecretFinder(file)
    try:
        finder.dump(value)
    except Exception:  # Pickle raises what the object does. Such a one can only be stored as its text.
        return HIDDEN if finder.has_found else value
    if not finder.has_found:
        return value

    class Copier(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return finder.aside[number]

    return Copier(io.BytesIO(file.getvalue())).load()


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
    for secret in _secrets_in_urls(value):
        learnt.setdefault(secret, HIDDEN)


def _secrets_in_urls(value: str) -> list[str]:
    """A user's name is none, even where it is the password too."""
    if "://" not in value:
        return []
    logins = [*LOGIN.findall(value), _login_of_whole_url(value).partition(":")[::2]]
    found = [password for user, password in logins if password != user]
    found += filter(_looks_random, LONE_TOKEN.findall(value))
    for url in QUERY.finditer(value):
        found += [content for name, content in _parameters(url["query"]) if _is_secret_parameter(name, content)]
    return [form for secret in found if secret for form in (secret, unquote(secret))]


def _login_of_whole_url(value: str) -> str:
    """user:password, or nothing. Where a value is one URL, a comma or a space does not end it."""
    url = WHOLE_URL.fullmatch(value)
    with contextlib.suppress(ValueError):
        if url and (parts := urlsplit(f"//{url['rest']}")).password is not None:
            return parts.netloc.rpartition("@")[0]
    return ""


def _may_be_a_token(name: str, value: str) -> bool:
    name = _snake_case(name)
    is_vocabulary = value.startswith(("<", "[")) or VOCABULARY_NAME.search(name)
    return name.endswith("token") and len(value) >= SHORTEST and not is_vocabulary


def _looks_random(value: str) -> bool:
    """A long run of letters and digits that is not mostly words, as resnet50v2imagenet1k is."""

    def unless_a_word(letters: re.Match[str]) -> str:
        vowels = len(re.findall("[aeiouy]", letters[0].lower()))
        return "" if 5 * vowels >= len(letters[0]) and not re.search("[^aeiouy]{5}", letters[0]) else letters[0]

    rests = (re.sub("[A-Z]?[a-z]{4,}", unless_a_word, run) for run in LONG_RUN.findall(value))
    return any(len(rest) >= 9 for rest in rests) or bool(UUID.search(value))


def _is_path(value: str) -> bool:
    return value.startswith(("/", "./", "../", "~/")) and "=" not in value and not _looks_random(value)


def _is_secret_variable(name: str, value: str) -> bool:
    """In the environment, a key is seldom a column's, and a token seldom a model's."""
    is_key = name.upper().endswith("KEY") and _is_distinctive(value)
    return name != "PWD" and (is_secret(name, value) or _may_be_a_token(name, value) or is_key)


def _is_distinctive(secret: str) -> bool:
    """Whether it is unlikely to be part of an innocent value, as the password `training` is of a path."""
    return len(secret) >= 16 or (len(secret) >= 8 and bool(re.search(r"\d", secret)) and not secret.isdigit())


def _without_learnt(value: str) -> str:
    shown = urls(value)
    for secret in sorted(learnt, key=len, reverse=True):
        if secret in shown and _is_distinctive(secret) and (secret == value or not _is_path(value)):
            shown = shown.replace(secret, learnt[secret])
    return value if shown == value else shown


def _parameters(query: str) -> list[tuple[str, str]]:
    return [part.partition("=")[::2] for part in query.split("&")]


def _is_secret_parameter(name: str, value: str) -> bool:
    name = _snake_case(name)
    is_named = bool(SIGNATURE.search(name)) or name in ("key", "token", "jwt")
    return is_named or is_secret(name, value) or _may_be_a_token(name, value)


def _without_secret_parameters(url: re.Match[str]) -> str:
    """A signature covers the whole query, whose dates change with it."""
    parameters = _parameters(url["query"])
    if any(SIGNATURE.search(_snake_case(name)) for name, _ in parameters):
        return url["address"]
    kept = [f"{name}={value}" for name, value in parameters if not _is_secret_parameter(name, value)]
    if len(kept) == len(parameters):
        return url[0]
    return f"{url['address']}?{'&'.join(kept)}".removesuffix("?")


def _is_number(value: str) -> bool:
    try:
        float(value.rstrip(".%)]}"))
    except ValueError:
        return False
    return True


def _without_value(found: re.Match[str]) -> str:
    if found["value"].lower() in ("null", "none", "true", "false", "...") or _is_number(found["value"]):
        return found[0]
    if not is_secret(found["name"], found["value"]):
        return found[0]
    return found[0][: found.start("value") - found.start()] + HIDDEN
