"""Keeping secrets out of everything that we print or store."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|credential|connection_?string|authorization|(^|[_.\-])(key|key_id|apikey|token|sas|pass)$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_SHORTEST = 6  # masking every "key" or "1" in a log would hide more than it protects


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)))


def secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Gives the text under keys that are named like secrets, and the passwords in URLs."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, is_secret or is_secret_name(str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, is_secret)
    elif isinstance(value, str):
        yield from [value] if is_secret else _URL_PASSWORD.findall(value)


class Redactor:
    def __init__(self) -> None:
        self._secrets: list[str] = []

    def learn(self, secrets: Iterable[str]) -> None:
        self._secrets = sorted({*self._secrets, *(s for s in secrets if len(s) >= _SHORTEST)}, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def data(self, value: Any, is_secret: bool = False) -> Any:
        if isinstance(value, Mapping):
            return {key: self.data(item, is_secret or is_secret_name(str(key))) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item, is_secret) for item in value]
        if isinstance(value, str):
            return MASK if is_secret else self.text(value)
        return value


redactor = Redactor()  # one for the process, since whatever prints must use it
