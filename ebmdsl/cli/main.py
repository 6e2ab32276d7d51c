"""The `ebmdsl` command. Results go to standard output, and progress, warnings and errors to standard error."""

import contextlib
import gc
import importlib
import keyword
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import click

import ebmdsl
from ebmdsl.cli.signature import as_command
from ebmdsl.errors import EbmError, EbmWarning, ModelError, UsageError

# The command NAME is the function NAME in the module cli/NAME.py; a keyword of Python gets an underscore.
COMMANDS = (
    *("demo", "new", "check", "compile", "render", "train", "compare", "plot"),
    *("predict", "eval", "import", "export", "explain", "inspect", "solve", "lsp", "doctor"),
)


class _LazyCommands(Mapping[str, click.Command]):
    """The commands by name. Each is imported on first use, which keeps start-up quick."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in COMMANDS:
            raise KeyError(name)
        # Objects made by imports live until exit, so garbage collection would only waste time on them.
        gc.disable()
        try:
            function = f"{name}_" if keyword.iskeyword(name) else name
            return as_command(name, getattr(importlib.import_module(f"ebmdsl.cli.{function}"), function))
        finally:
            gc.freeze()
            gc.enable()

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


class _App(click.Group):
    """Lists the commands in the order of `COMMANDS`, lets `--data` take several files, and exits quietly on Ctrl-C."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, words = super().resolve_command(ctx, args)
        return name, command, _repeat_data_option(words) if name != "plot" else words  # which takes several models

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(130)  # the shell's status for Ctrl-C; click would print "Aborted!" and exit with 1


def _repeat_data_option(words: list[str]) -> list[str]:
    """Rewrite `MODEL --data a b` as `MODEL --data a --data b`, since a shell expands `*.txt` to several words.

    This is unambiguous only when the model comes first.
    """
    if not words or words[0].startswith("-"):
        return words
    result: list[str] = []
    for word in words:
        result += ["--data", word] if result[-2:-1] == ["--data"] and not word.startswith("-") else [word]
    return result


def _set_up_completion(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from ebmdsl.cli import completion

        (completion.install if option.name == "install_completion" else completion.show)(context.command)
        context.exit()


_COMPLETION_FLAG: dict[str, Any] = {"is_flag": True, "expose_value": False, "callback": _set_up_completion}


@click.group(cls=_App, commands=_LazyCommands(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ebmdsl.__version__, message="ebmdsl %(version)s", help="Print the version.")
@click.option("--install-completion", help="Install completion for the current shell.", **_COMPLETION_FLAG)
@click.option("--show-completion", help="Print the script that completes for the current shell.", **_COMPLETION_FLAG)
def app() -> None:
    """Compile, train and draw energy-based models."""


def main() -> None:
    """Run the command line. Exits with 0, with 1 for an error in the model or data, or with 2 for wrong usage."""
    with contextlib.suppress(AttributeError):  # a name in any script must print in any locale
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with warnings.catch_warnings(action="always", category=EbmWarning):
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            try:
                app(prog_name="ebmdsl")
            finally:
                sys.stdout.flush()
        except EbmError as error:
            print(error if isinstance(error, ModelError) else f"error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            sys.exit("error: there is not enough memory for this model and data")
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try to flush again
            sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {error}")
