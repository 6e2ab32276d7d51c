"""Printing and installing click's shell completion script."""

import os
import subprocess
from pathlib import Path

import click
import shellingham
from click.shell_completion import get_completion_class

from ebmdsl import files
from ebmdsl.errors import EbmError

_VARIABLE = "_EBMDSL_COMPLETE"  # through which the script asks click for completions


def show(app: click.Command) -> None:
    """Print the completion script for the current shell."""
    print(_script(app, _current_shell()))


def install(app: click.Command) -> None:
    """Write the completion script under the user's home, and make the current shell load it at start-up."""
    shell, home = _current_shell(), Path.home()
    script = _script(app, shell)
    if shell == "bash":
        path = home / ".bash_completions/ebmdsl.sh"
        _append_once(home / ".bashrc", "source ~/.bash_completions/ebmdsl.sh")
    elif shell == "zsh":
        path = home / ".zfunc/_ebmdsl"
        _append_once(home / ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit")
    elif shell == "fish":
        path = home / ".config/fish/completions/ebmdsl.fish"
    else:
        asked = subprocess.run([shell, "-NoProfile", "-Command", "$PROFILE"], capture_output=True, text=True)
        if not asked.stdout.strip():
            raise EbmError(f"{shell} did not name its profile; add the output of --show-completion to it")
        profile = Path(asked.stdout.strip())
        path = profile.with_name("ebmdsl-completion.ps1")
        _append_once(profile, f'. "$PSScriptRoot/{path.name}"')
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, f"{script}\n".encode())
    print(f"wrote {path}; {shell} will complete ebmdsl in each new terminal")


def _current_shell() -> str:
    try:
        return str(shellingham.detect_shell()[0])
    except shellingham.ShellDetectionFailure:
        return Path(os.environ.get("SHELL", "this shell")).name


def _script(app: click.Command, shell: str) -> str:
    completion_class = get_completion_class("powershell" if shell == "pwsh" else shell)
    if completion_class is None:
        raise EbmError(f"there is no completion for {shell}; there is for bash, zsh, fish and PowerShell")
    return completion_class(app, {}, "ebmdsl", _VARIABLE).source()


def _append_once(path: Path, line: str) -> None:
    if not (path.is_file() and os.fsencode(line) in path.read_bytes()):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(os.fsencode(f"\n{line}\n"))
