"""Storage options as people type them: in a config, in the environment, or after --storage-option."""

import json
import re
from collections.abc import Sequence
from typing import Any

from shardpoint.errors import UsageError
from shardpoint_orchestrator.config.secrets import is_secret_name, redactor, secrets_in

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TEXT = re.compile(r"(name|id|profile|project|account|user|host)$")


def option_value(name: str, text: str) -> Any:
    """fsspec takes any text for true, so `anon: no` must become False here. A key or a name stays text."""
    if is_secret_name(name) or _TEXT.search(name):
        return text
    if re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", text):
        return json.loads(text)
    return _SWITCHES.get(text.lower(), text)


def parse_options(pairs: Sequence[str]) -> dict[str, Any]:
    """A dotted key nests: client_kwargs.region_name=eu-west-1."""
    options: dict[str, Any] = {}
    for pair in pairs:
        dotted, equals, text = pair.partition("=")
        *parents, name = dotted.split(".")
        target = options
        for parent in parents:
            target = target.setdefault(parent, {}) if isinstance(target, dict) else target
        if not equals or not name or not isinstance(target, dict):
            raise UsageError("--storage-option takes KEY=VALUE, such as --storage-option endpoint_url=http://host:9000")
        target[name] = option_value(name, text)
    redactor.learn(secrets_in(options))
    return options
