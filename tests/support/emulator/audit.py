"""Prints whatever the stand-in offers that the installed CuPy lacks. It needs no GPU."""

import functools
import inspect
import re

import cupy

from tests.support.emulator import array, stand_in

# CuPy takes these through *args or **kwargs, or lists them only in its Cython source.
_UNLISTED = {"ufunc.__call__": {"casting"}, "matmul": {"x1", "x2"}}


def _offered():
    yield from stand_in.offered()
    for name in array.FUNCTION_METHODS:  # they take what the function takes
        for keyword in list(inspect.signature(stand_in.NAMES[name]).parameters)[1:]:
            yield f"ndarray.{name}", keyword


def _keywords(own):
    if isinstance(own, str):
        return [own] if own.isidentifier() else []
    if not (callable(own) and getattr(own, "__module__", "").startswith("tests.support.emulator")):
        return []
    try:
        parameters = inspect.signature(own).parameters.values()
    except ValueError:
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "self"]


def _documented(real):
    """The words of a signature. Compiled functions have theirs in the docstring."""
    try:
        signature = str(inspect.signature(real))
    except (TypeError, ValueError):
        signature = (real.__doc__ or "").partition("\n")[0]
    return set(re.findall(r"\w+", signature + (real.__doc__ or "" if "**" in signature else "")))


def differences(name, own):
    try:
        real = functools.reduce(getattr, name.split("."), cupy)
    except AttributeError:
        return [f"cupy.{name} does not exist"]
    except ImportError:  # it exists, but its library is not installed
        return []
    if isinstance(own, stand_in.ufuncs.ufunc):
        return [] if isinstance(real, cupy.ufunc) else [f"cupy.{name} is no ufunc"]
    if name.endswith("__") and not name.endswith(("__call__", "__dlpack__")):
        return []  # Python passes their arguments by position
    known = _documented(real) | _UNLISTED.get(name, set())
    return [f"cupy.{name} takes no {keyword}" for keyword in _keywords(own) if keyword not in known]


if __name__ == "__main__":
    offered = list(_offered())
    print(*(line for name, own in offered for line in differences(name, own)), f"{len(offered)} checked", sep="\n")
