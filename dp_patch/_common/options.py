"""The options of ``enable()``, and which ones are in force."""

import os
from collections.abc import Mapping

# The first choice is the default.
CHOICES: Mapping[str, tuple[str, ...]] = {"mode": ("auto", "exact", "replicas"), "broadcast": ("always", "changed")}

# None while dp_patch is disabled.
current: Mapping[str, str] | None = None


def value_of(option: str) -> str:
    """The value in force. Another thread may have called ``disable()`` a moment ago, and then it is the default."""
    return (current or {}).get(option, CHOICES[option][0])


def variable_for(option: str) -> str:
    return f"DP_PATCH_{option.upper()}"


def validate(options: Mapping[str, object]) -> None:
    for option, value in options.items():
        if option not in CHOICES:
            raise TypeError(f"dp_patch has no option {option!r}. Valid options: {', '.join(CHOICES)}.")
        _check_value(option, value, given_as=option)


def resolve(arguments: Mapping[str, str]) -> Mapping[str, str]:
    """Arguments win over the options in force, those over variables, and those over defaults."""
    validate(arguments)
    chosen = {**(current or {}), **arguments}
    return {option: chosen.get(option) or _from_environment(option) for option in CHOICES}


def _from_environment(option: str) -> str:
    value = os.environ.get(variable_for(option), "").strip().lower() or CHOICES[option][0]
    _check_value(option, value, given_as=variable_for(option))
    return value


def _check_value(option: str, value: object, given_as: str) -> None:
    if not isinstance(value, str) or value not in CHOICES[option]:
        raise ValueError(f"{given_as}={value!r} is not valid. Use {' or '.join(map(repr, CHOICES[option]))}.")
