"""Handing configs to SLURM jobs. They travel in a file, and their secrets in the environment."""

import json
import os
import re
from typing import Any

from samestep import redact
from samestep.errors import UserError

VARIABLE = "SAMESTEP_SECRETS"


def take_secrets_out(values: Any) -> tuple[Any, dict[str, str]]:
    """What may be written, and the environment in which `put_secrets_back` makes it whole again."""
    secrets: list[Any] = []

    def numbered(name: str, value: Any) -> Any:
        if not isinstance(value, str | int) or redact.stored_value(name, value) == value:
            return value
        if value not in secrets:
            secrets.append(value)
        return f"<{VARIABLE} {secrets.index(value)}>"

    values = redact.map_leaves(values, numbered)
    return values, {VARIABLE: json.dumps({"values": secrets, "learnt": redact.learnt})} if secrets else {}


def put_secrets_back(values: Any) -> Any:
    handed = json.loads(os.environ.pop(VARIABLE, "{}"))
    redact.learnt.update(handed.get("learnt", {}))

    def secret(name: str, value: Any) -> Any:
        number = re.fullmatch(rf"<{VARIABLE} (\d+)>", value) if isinstance(value, str) else None
        if number and not handed:
            raise UserError(f"the secret {name} travels in the environment, which SLURM must export to the job.")
        return handed["values"][int(number[1])] if number else value

    return redact.map_leaves(values, secret)
