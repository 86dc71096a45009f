"""Writes docs/reference/keys.md from the declarations in each package's settings.py. `make format` runs it."""

from pathlib import Path

from samestep.config.schema import KEYS, rule_of
from samestep.settings import Key, Rule, describe, in_words

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "keys.md"
OPENING = """# Keys

This page is generated from the keys' declarations. The default is the value that a key has unless a file in `conf/`
sets it, as each task's file does for several. `python train.py --cfg job --resolve` prints the values for a given
command line. A key marked with * is in the config only when its task or its group is chosen.

The last column is the key's rule when you [run again](runs.md#running-again) with another value. A key that is not
listed has the rule of its section, and outside all sections it is recorded.

| Rule | A change |
|---|---|
"""
HEADER = "| Key | Meaning | Values | Default | Rule |\n|---|---|---|---|---|"


def row(name: str, key: Key) -> str:
    default = {"None": "null", "True": "true", "False": "false"}.get(str(key.default), str(key.default))
    condition, _, choices = (key.only or "").partition("=")
    only = f". Read only if {condition} is {in_words(choices)}" if key.only else ""
    mark = "" if key.owner._in_every_config else "*"
    cells = [f"`{name}`{mark}", key.meaning + only, describe(key.type), f"`{default}`", rule_of(name).name.lower()]
    return f"| {' | '.join(cells)} |"


def page() -> str:
    top = {name: key for name, key in KEYS.items() if "." not in name}
    lines = [OPENING + "\n".join(f"| {rule.name.lower()} | {rule.value} |" for rule in Rule), "\n## The job\n", HEADER]
    lines += [row(name, key) for name, key in top.items() if not key.is_section]
    for section in (name for name, key in top.items() if key.is_section):
        lines.append(f"\n## {section}\n\n{top[section].meaning}. Its rule is {rule_of(section).name.lower()}.")
        rows = [row(name, key) for name, key in KEYS.items() if name.startswith(f"{section}.")]
        if rows:
            lines += ["", HEADER, *rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
