"""A context's options, and the checks for arguments that people type."""

import inspect
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Self, TypedDict
from uuid import UUID

from ._states import StreamState

StreamId = str | UUID
Seconds = float | str | timedelta
WaitUntil = Callable[[Future[StreamState]], object]

MAX_ID_LENGTH = 512
_TEN_YEARS = 10 * 365 * 86400


class OptionArguments(TypedDict, total=False):
    key_prefix: str
    retention: Seconds
    sentinel_ttl: Seconds
    lease: Seconds
    watchdog_interval: Seconds
    shutdown_timeout: Seconds
    idle_timeout: Seconds | None
    redis_timeout: Seconds | None
    batch_interval: Seconds | None
    max_stream_size: int | str
    max_producers: int | str
    max_on_end_calls: int | str
    max_held_responses: int | str | None
    wait_until: WaitUntil | None


@dataclass(frozen=True, slots=True)
class Options:
    key_prefix: str = "resumable-sync"
    retention: float = 3600
    sentinel_ttl: float = 86400
    lease: float = 15
    watchdog_interval: float = 2
    shutdown_timeout: float = 25
    idle_timeout: float | None = 3600
    redis_timeout: float | None = None
    batch_interval: float | None = None
    max_stream_size: int = 64 * 2**20
    max_producers: int = 10_000
    max_on_end_calls: int = 10
    max_held_responses: int | None = None
    wait_until: WaitUntil | None = None

    @classmethod
    def parse(cls, given: Mapping[str, object], url_timeout: float | None) -> Self:
        for name in given.keys() - _PARSERS.keys():
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(_PARSERS)}")
        values: dict[str, Any] = {field.name: field.default for field in fields(cls)}
        values |= {name: _PARSERS[name](name, value) for name, value in given.items()}
        values["sentinel_ttl"] = max(values["sentinel_ttl"], values["retention"])
        values["redis_timeout"] = values["redis_timeout"] or url_timeout
        return cls(**values)

    @property
    def io_timeout(self) -> float:
        """How long Redis may stay silent. By default, a dead connection is replaced within a lease."""
        return self.redis_timeout or min(2.0, max(0.5, self.lease / 4))


def settings_to_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a framework's `URL` and `<OPTION>` settings into a context's arguments."""
    arguments = {name.lower(): value for name, value in settings.items()}
    url = arguments.pop("url", None)
    return arguments if url is None or url == "" else {**arguments, "redis": url}


def checked_id(stream_id: object) -> str:
    if isinstance(stream_id, UUID):  # what a route's uuid converter gives
        return str(stream_id)
    if not isinstance(stream_id, str):
        raise TypeError(f"stream_id must be a str, not {type(stream_id).__name__}")
    if not 0 < len(stream_id) <= MAX_ID_LENGTH:
        raise ValueError(f"stream_id must have 1 to {MAX_ID_LENGTH} characters, not {len(stream_id)}")
    return stream_id


def seconds(name: str, value: object, *, least: float = 0.001) -> float:
    number = _number(name, value.total_seconds() if isinstance(value, timedelta) else value)
    if not least <= number <= _TEN_YEARS:
        raise ValueError(f"{name} must be between {least} seconds and ten years, not {value!r}")
    return number


def count(name: str, value: object, *, least: int = 1) -> int:
    number = _number(name, value)
    if not least <= number < 2**53 or number != int(number):
        raise ValueError(f"{name} must be a whole number from {least} to 2**53, not {value!r}")
    return int(number)


def blocking_function(name: str, value: object) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")
    for function in (value, type(value).__call__):
        if any(test(function) for test in (inspect.iscoroutinefunction, inspect.isasyncgenfunction)):
            raise TypeError(f"{name} is async; it must be a plain function")
        if inspect.isgeneratorfunction(function):
            raise TypeError(f"{name} has a yield, so a call would not run it; it must be a plain function")
    return value


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except ValueError:
        raise ValueError(f"{name} must be a number, not {value!r}") from None


def optional_seconds(name: str, value: object) -> float | None:
    return None if _is_none(value) else seconds(name, value)


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def _prefix(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    prefix = value.strip()
    # A brace would take over the hash tag that keeps a stream's keys in one cluster slot.
    if not prefix or not prefix.isprintable() or "{" in prefix or "}" in prefix:
        raise ValueError(f"{name} must be printable, not empty and without braces, not {value!r}")
    return prefix


def _callback(name: str, value: object) -> object:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    return value


_PARSERS: dict[str, Callable[[str, object], Any]] = {
    "key_prefix": _prefix,
    "retention": seconds,
    "sentinel_ttl": seconds,
    "lease": seconds,
    "watchdog_interval": seconds,
    "shutdown_timeout": lambda name, value: seconds(name, value, least=0),
    "idle_timeout": optional_seconds,
    "redis_timeout": optional_seconds,
    "batch_interval": optional_seconds,
    "max_stream_size": count,
    "max_producers": count,
    "max_on_end_calls": count,
    "max_held_responses": lambda name, value: None if _is_none(value) else count(name, value, least=0),
    "wait_until": _callback,
}
