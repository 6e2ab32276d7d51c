"""The released version of ebmdsl, taken from this repository's history, as a peer for the present one.

    with released_tree() as released:
        theirs, ours = (python_in(tree, "-m", "ebmdsl", "--version") for tree in (released, PRESENT_TREE))

Each version runs in a process of its own, since both are the package `ebmdsl`.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

COMMIT = "06dc4f5"
PRESENT_TREE = Path(__file__).parents[1]


@contextlib.contextmanager
def released_tree():
    """A temporary folder with the files of COMMIT."""
    archive = subprocess.run(["git", "archive", "--format=zip", COMMIT], cwd=PRESENT_TREE, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"this benchmark needs a clone with the commit {COMMIT}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
        yield Path(folder)


def python_in(tree, *arguments, **environment):
    """What Python prints when it runs with these arguments, and imports ebmdsl from `tree`."""
    environment = os.environ | {"PYTHONPATH": str(tree)} | environment
    command = [sys.executable, "-P", *map(str, arguments)]  # -P keeps the current folder off the path
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
