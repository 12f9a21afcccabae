"""The options of ``enable()``, and which ones are in force."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# The first choice is the default.
CHOICES: Mapping[str, tuple[str, ...]] = {
    "mode": ("auto", "exact", "replicas"),
    "broadcast": ("auto", "always", "changed"),
    "overlap": ("on", "off"),
}
ALL = "all"
# `devices` is ALL or a tuple of ids, and `shares` "even" or a tuple of numbers.
DEFAULTS: Mapping[str, Any] = {
    **{name: choices[0] for name, choices in CHOICES.items()},
    "devices": None,
    "shares": None,
}

# None while dp_patch is disabled.
current: Mapping[str, Any] | None = None


def value_of(option: str) -> Any:
    """The value in force. Another thread may have called ``disable()`` a moment ago, and then it is the default."""
    return (current or DEFAULTS)[option]


def is_like_stock() -> bool:
    """Whether the mode asks for stock's draws, its collectives, and its zeros for a weight that goes unused."""
    return bool(value_of("mode") == "replicas")


def numbers_for_shares() -> tuple[float, ...]:
    shares = value_of("shares")
    return shares if isinstance(shares, tuple) else ()


def variable_for(option: str) -> str:
    return f"DP_PATCH_{option.upper()}"


def validate(options: Mapping[str, object]) -> dict[str, Any]:
    """The options with their values in the form in which they are kept."""
    for option in options:
        if option not in DEFAULTS:
            raise TypeError(f"dp_patch has no option {option!r}. Valid options: {', '.join(DEFAULTS)}.")
    return _fitting_together({option: parse(option, value, given_as=option) for option, value in options.items()})


def resolve(arguments: Mapping[str, object]) -> Mapping[str, Any]:
    """Choose a value for every option.

    Arguments win over the options in force, those over variables, and those over defaults.
    """
    chosen = {**(current or {}), **validate(arguments)}
    return _fitting_together({name: chosen[name] if name in chosen else _from_environment(name) for name in DEFAULTS})


def parse(option: str, value: object, given_as: str) -> Any:
    if option in CHOICES:
        if isinstance(value, str) and value in CHOICES[option]:
            return value
        advice = f"Use {' or '.join(map(repr, CHOICES[option]))}."
    else:
        word, parse_item, advice = _LISTS[option]
        if value is None or (isinstance(value, str) and value == word):
            return value
        with contextlib.suppress(TypeError, ValueError):
            if items := tuple(map(parse_item, _items_of(value))):
                return items
    raise ValueError(f"{given_as}={value!r} is not valid. {advice}")


def _items_of(value: Any) -> Iterable[Any]:
    if isinstance(value, set | frozenset | Mapping | bytes):  # the order matters
        raise TypeError
    return value.split(",") if isinstance(value, str) else value  # type: ignore[no-any-return]


def _device_id(item: Any) -> int:
    if named := re.fullmatch(r"(?:cuda:)?(\d+)", format(item).strip()):  # an integer or a `torch.device` too
        return int(named[1])
    raise ValueError


def _share(item: Any) -> float:
    if isinstance(item, bool) or not 0 < float(item) < math.inf:
        raise ValueError
    return float(item)


# For each option that takes a list: the word that it takes instead, how to parse an item, and the advice.
_LISTS: Mapping[str, tuple[str, Callable[[Any], Any], str]] = {
    "devices": (ALL, _device_id, "Use 'all', or a list of GPU ids: [0, 1] in Python, and 0,1 in a flag or a variable."),
    "shares": (
        "even",
        _share,
        "Use 'even', or a positive number for each device: (1, 3) in Python, and 1,3 elsewhere.",
    ),
}


def _fitting_together(options: dict[str, Any]) -> dict[str, Any]:
    devices = options.get("devices")
    shares = options.get("shares")
    if isinstance(devices, tuple) and len(devices) > 1 and isinstance(shares, tuple):
        check_shares(shares, len(devices))
    return options


def check_shares(shares: tuple[float, ...], device_count: int) -> None:
    if len(shares) != device_count:
        raise ValueError(
            f"dp_patch: shares=({', '.join(f'{share:g}' for share in shares)}) has {len(shares)} numbers, but "
            f"{device_count} devices are listed. Give one number for each, in the order of their ids."
        )


def _from_environment(option: str) -> Any:
    text = os.environ.get(variable_for(option), "").strip().lower()
    return parse(option, text, given_as=variable_for(option)) if text else DEFAULTS[option]
