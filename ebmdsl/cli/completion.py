"""Setting up a shell to complete commands, options and their values."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import click
import shellingham
from click.shell_completion import ShellComplete, get_completion_class, split_arg_string

from ebmdsl import files
from ebmdsl.errors import EbmError

VARIABLE = "_EBMDSL_COMPLETE"


def show(app: click.Command) -> None:
    print(_script(app, _shell()))


def install(app: click.Command) -> None:
    shell, home = _shell(), Path.home()
    script = _script(app, shell)
    if shell == "bash":
        path = home / ".bash_completions/ebmdsl.sh"
        _add_line(home / ".bashrc", "source ~/.bash_completions/ebmdsl.sh")
    elif shell == "zsh":
        path = home / ".zfunc/_ebmdsl"
        _add_line(home / ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit")
    elif shell == "fish":
        path = home / ".config/fish/completions/ebmdsl.fish"
    else:
        asked = subprocess.run([shell, "-NoProfile", "-Command", "$PROFILE"], capture_output=True, text=True)
        if not asked.stdout.strip():
            raise EbmError(f"{shell} did not name its profile; add the output of --show-completion to it")
        profile = Path(asked.stdout.strip())
        path = profile.with_name("ebmdsl-completion.ps1")
        _add_line(profile, f'. "$PSScriptRoot/{path.name}"')
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, f"{script}\n".encode())
    print(f"wrote {path}; {shell} will complete ebmdsl in each new terminal")


def _shell() -> str:
    try:
        return str(shellingham.detect_shell()[0])
    except shellingham.ShellDetectionFailure:
        return Path(os.environ.get("SHELL", "this shell")).name


def _script(app: click.Command, shell: str) -> str:
    kind = get_completion_class("powershell" if shell == "pwsh" else shell)
    if kind is None:
        raise EbmError(f"there is no completion for {shell}; there is for bash, zsh, fish and PowerShell")
    return kind(app, {}, "ebmdsl", VARIABLE).source()


def _add_line(path: Path, line: str) -> None:
    if not (path.is_file() and os.fsencode(line) in path.read_bytes()):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(os.fsencode(f"\n{line}\n"))


def answer_older_script(app: click.Command, shell: str) -> None:
    """Scripts that an earlier ebmdsl installed ask with `complete_SHELL`, and expect answers in typer's forms."""
    if shell == "bash":
        words = [*split_arg_string(os.environ["COMP_WORDS"]), ""][: int(os.environ["COMP_CWORD"]) + 1]
    else:
        line = os.environ.get("_TYPER_COMPLETE_ARGS", "")
        in_word = os.environ.get("_TYPER_COMPLETE_WORD_TO_COMPLETE") if shell == "powershell" else line[-1:] != " "
        words = split_arg_string(line) + ([] if in_word else [""])
    found = ShellComplete(app, {}, "ebmdsl", VARIABLE).get_completions(words[1:-1], words[-1])
    offered = [item.value for item in found if item.type == "plain"]
    if shell == "zsh":
        print(f"compadd -- {shlex.join(offered)}" if offered else "_files")
    elif shell == "fish" and os.environ.get("_TYPER_COMPLETE_FISH_ACTION") == "is-args":
        sys.exit(not offered)
    else:
        sys.stdout.writelines(f"{value}::: \n" if shell == "powershell" else f"{value}\n" for value in offered)
