"""The public exception, and the option validators that raise it. Imports only the standard library."""

import importlib
import math
import numbers
from collections.abc import Collection
from itertools import islice
from types import ModuleType

__all__ = ["InputError"]


class InputError(ValueError):
    """Data or options that mijax cannot use. The message names the cause and the remedy.

    Examples
    --------
    >>> import mijax
    >>> try:
    ...     mijax.entropy([1, 2], base=1)
    ... except mijax.InputError as error:
    ...     print(error)
    base must be positive and not 1, not 1. Use 2 for bits or None for nats.
    """


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise :class:`InputError` unless ``value`` is one of ``choices``."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def check_integer(name: str, value: object, low: int = 1, high: float = math.inf) -> None:
    """Raise :class:`InputError` unless ``value`` is an integer from ``low`` to ``high``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be an integer {allowed}, not {value!r}.")


def check_fraction(name: str, value: object, *, one_allowed: bool = False) -> None:
    """Raise :class:`InputError` unless ``value`` is in (0, 1), or in (0, 1] if ``one_allowed``."""
    if not isinstance(value, numbers.Real) or not (0 < float(value) < 1 or (one_allowed and value == 1)):
        upper = "at most 1" if one_allowed else "below 1"
        raise InputError(f"{name} must be above 0 and {upper}, not {value!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the ``extra`` to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}. In the mijax source directory, run: pip install ".[{extra}]"'
        ) from error


def format_names(names: Collection[object], limit: int = 5) -> str:
    """Format the first ``limit`` names for a message."""
    shown = ", ".join(repr(str(name)) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
