"""Running ebmdsl as its users do."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ebmdsl.cli.main import COMMANDS, main

# Starting Python takes longer than most commands, so each is forked from a process that has only imported them.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, *(f"ebmdsl.cli.{name}" for name in COMMANDS)])


def _checked(result, status):
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result


def run_python(*arguments, cwd, status=0, **environment):
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": cwd, "env": os.environ | environment, "capture_output": True, "encoding": "utf-8"}
    return _checked(subprocess.run(command, **options), status)


def _as_command(words, cwd, outputs):
    os.chdir(cwd)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["ebmdsl", *words]
    main()


def run_ebmdsl(line, cwd, status=0, **environment):
    if environment:
        return run_python("-m", "ebmdsl", *line.split(), cwd=cwd, status=status, **environment)
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = _FORKS.Process(target=_as_command, args=(line.split(), cwd, outputs))
        process.start()
        process.join()
        texts = [path.read_text(encoding="utf-8") for path in outputs]
    return _checked(subprocess.CompletedProcess(line, process.exitcode, *texts), status)
