"""A command is a function, and its signature says which arguments and options it takes.

A parameter is annotated in one of these ways:

- `Annotated[T, Argument(...)]` or `Annotated[T, Option(...)]`. A list may be given several times, and a bool is a flag.
- A class, or `Annotated[T, function]`. It stands for a group: the command gets the options in the signature of that
  class or function, and the parameter gets the result of calling it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import click
from click.core import Context


class Argument(NamedTuple):
    metavar: str
    help: str


class Option(NamedTuple):
    """`flags` are by default the parameter's name. `values` gives what a shell offers, each perhaps with its help."""

    metavar: str | None
    help: str
    flags: Sequence[str] = ()
    values: Callable[[], Sequence[str | tuple[str, str]]] | None = None


def flag(name: str, help: str) -> Option:
    """One that has no --no- form."""
    return Option(None, help, [name])


def one_of(choices: Sequence[str], help: str) -> Option:
    return Option("|".join(choices), help, values=lambda: choices)


def as_command(name: str, function: Callable[..., None]) -> click.Command:
    return click.Command(
        name,
        params=list(_parameters(function)),
        callback=lambda **given: _call(function, given),
        help=inspect.getdoc(function),
    )


def _parts(function: Callable[..., Any]) -> Iterator[tuple[inspect.Parameter, Any]]:
    """Each parameter, with its Argument, its Option, or what makes its group."""
    for parameter in inspect.signature(function).parameters.values():
        kind = parameter.annotation
        yield parameter, get_args(kind)[1] if get_origin(kind) is Annotated else kind


def _parameters(function: Callable[..., Any]) -> Iterator[click.Parameter]:
    for parameter, role in _parts(function):
        yield from _parameters(role) if callable(role) else [_for_click(parameter, role)]


def _call(function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    arguments = {}
    for parameter, role in _parts(function):
        value = _call(role, given) if callable(role) else given[parameter.name]
        is_list = isinstance(value, tuple) and not callable(role)
        arguments[parameter.name] = (list(value) or None) if is_list else value
    return function(**arguments)


def _for_click(parameter: inspect.Parameter, role: Argument | Option) -> click.Parameter:
    kind = get_args(parameter.annotation)[0]
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
    is_list = get_origin(kind) is list
    kind = get_args(kind)[0] if is_list else kind
    details: dict[str, Any] = {"metavar": role.metavar, "help": role.help}
    details |= {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
    details["type"] = click.Path(path_type=Path) if kind is Path else kind
    if isinstance(role, Argument):
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, **details)
    word = parameter.name.replace("_", "-")
    flags = role.flags or [f"--{word}/--no-{word}" if kind is bool else f"--{word}"]
    if kind is bool:
        details["is_flag"] = True
    if role.values:
        details["shell_complete"] = _offering(role.values)
    elif kind is str:  # which may name a file, as --valid does
        details["shell_complete"] = click.Path().shell_complete
    return click.Option([parameter.name, *flags], multiple=is_list, show_default=True, **details)


def _offering(values: Callable[[], Sequence[str | tuple[str, str]]]) -> Callable[[Context, Any, str], list[Any]]:
    def complete(_context: Context, _parameter: Any, typed: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        described = [(value, None) if isinstance(value, str) else value for value in values()]
        return [CompletionItem(value, help=help) for value, help in described if value.startswith(typed)]

    return complete
