"""Running ebmdsl as its users do."""

import os
import subprocess
import sys


def run_python(*arguments, cwd, status=0, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, encoding="utf-8")
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result


def run_ebmdsl(line, **options):
    return run_python("-m", "ebmdsl", *line.split(), **options)
