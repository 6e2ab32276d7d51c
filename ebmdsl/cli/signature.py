"""Building a click command from a function's signature, so that commands can share groups of options.

A parameter is annotated in one of these ways:

- `Annotated[T, Argument(...)]` or `Annotated[T, Option(...)]`. A list may be given several times, and a bool is a flag.
- A class, or `Annotated[T, function]`. It stands for a group: the command gets the options in the signature of that
  class or function, and the parameter gets the result of calling it.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import click


class Argument(NamedTuple):
    """A positional argument, with its placeholder and its line of help."""

    metavar: str
    help: str


class Option(NamedTuple):
    """An option, with its placeholder and its line of help.

    `flags` default to the parameter's name. `choices` become a `click.Choice`; `complete` is click's `shell_complete`.
    """

    metavar: str | None
    help: str
    flags: Sequence[str] = ()
    choices: Sequence[str] = ()
    complete: Callable[[click.Context, click.Parameter, str], list[Any]] | None = None


def flag(name: str, help: str) -> Option:
    """A boolean option that has no `--no-` form."""
    return Option(None, help, [name])


def one_of(choices: Iterable[str], help: str, metavar: str | None = None, flags: Sequence[str] = ()) -> Option:
    """An option whose values click checks and completes. Its help shows them all, unless a `metavar` is given."""
    names = list(choices)
    return Option(metavar or "|".join(names), help, flags, names)


def as_command(name: str, function: Callable[..., None]) -> click.Command:
    """The click command that parses the options in `function`'s signature and calls it. Its help is the docstring."""
    return click.Command(
        name,
        params=list(_click_parameters(function)),
        callback=lambda **given: _call(function, given),
        help=inspect.getdoc(function),
    )


def _annotated_parameters(function: Callable[..., Any]) -> Iterator[tuple[inspect.Parameter, Any]]:
    """Each parameter with its role: an `Argument`, an `Option`, or the class or function that builds its group."""
    for parameter in inspect.signature(function).parameters.values():
        kind = parameter.annotation
        yield parameter, get_args(kind)[1] if get_origin(kind) is Annotated else kind


def _click_parameters(function: Callable[..., Any]) -> Iterator[click.Parameter]:
    for parameter, role in _annotated_parameters(function):
        yield from _click_parameters(role) if callable(role) else [_click_parameter(parameter, role)]


def _call(function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    """Call `function` with the values that click parsed, building each group first. An empty list becomes None."""
    arguments = {}
    for parameter, role in _annotated_parameters(function):
        value = _call(role, given) if callable(role) else given[parameter.name]
        is_list = isinstance(value, tuple) and not callable(role)
        arguments[parameter.name] = (list(value) or None) if is_list else value
    return function(**arguments)


def _click_parameter(parameter: inspect.Parameter, role: Argument | Option) -> click.Parameter:
    kind = get_args(parameter.annotation)[0]
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
    is_list = get_origin(kind) is list
    kind = get_args(kind)[0] if is_list else kind
    settings: dict[str, Any] = {"metavar": role.metavar, "help": role.help}
    settings |= {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
    settings["type"] = click.Path(path_type=Path) if kind is Path else kind
    if isinstance(role, Argument):
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, **settings)
    word = parameter.name.replace("_", "-")
    flags = role.flags or [f"--{word}/--no-{word}" if kind is bool else f"--{word}"]
    if kind is bool:
        settings["is_flag"] = True
    elif role.choices:
        settings["type"] = click.Choice(role.choices)
    elif kind is str:  # text may name a file, as that of --valid does
        settings["shell_complete"] = role.complete or click.Path().shell_complete
    return click.Option([parameter.name, *flags], multiple=is_list, show_default=True, **settings)
