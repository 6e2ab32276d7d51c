"""No module imports itself by way of others, even inside a function or under TYPE_CHECKING."""

import ast
import graphlib

from tests.support.paths import ROOT


def imports_in(path, modules):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def test_there_is_no_circle_of_imports():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "ebmdsl").rglob("*.py")
    }
    imports = {name: {*imports_in(path, paths)} & paths.keys() for name, path in paths.items()}
    assert "ebmdsl.runtime.engine" in imports["ebmdsl.model"]
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that names the circle
