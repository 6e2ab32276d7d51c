"""The tests mirror the source's folders, and share code only through `tests/support`."""

import ast

from tests.support.paths import ROOT, TESTS


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_test_imports_another():
    tests = {path.stem for path in TESTS.rglob("test_*.py")}
    imports = [(path.name, name) for path in TESTS.rglob("*.py") for name in imported_names(path)]
    assert [(file, name) for file, name in imports if tests & set(name.split("."))] == []


def test_each_folder_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    assert [str(folder) for folder in folders if not (ROOT / "ebmdsl" / folder).is_dir()] == ["models"]
    # Without __init__.py, pytest would put the folder on the import path.
    assert [folder for folder in folders if not (TESTS / folder / "__init__.py").exists()] == []
