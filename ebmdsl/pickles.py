"""What pickles call when they are opened, and the migration of those that version 0.1.0 wrote.

A model, a layer and an estimator pickle as a trained file and plain options, so the code behind them is free to move.
Users keep pickles for years, so the functions here keep their names and arguments. `import ebmdsl` imports this
module, which therefore imports the rest of ebmdsl only on use.
"""

import importlib
import sys
from collections.abc import Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The modules that 0.1.0's pickles import and that are gone, with the public names that those pickles take from each.
_REMOVED_MODULES = {"ebmdsl.runtime.inference": (), "ebmdsl.runtime.inference.options": ("Inference",)}


def open_model(content: bytes, backend: str, threads: int | None, inference: Any) -> Any:
    """The `Model` in a trained file's content, with the options of `ebmdsl.load`."""
    from_bytes = importlib.import_module("ebmdsl.model").from_bytes
    return from_bytes(content, "<pickle>", backend, None, threads, None, inference)


def open_package_model(
    written_by: str | None, program: bytes, content: bytes, backend: str, threads: int | None, inference: Any
) -> Any:
    """A compiled package's model. Its pickled `program` runs only with the ebmdsl of the fingerprint `written_by`."""
    if written_by is None or written_by != sys.modules["ebmdsl"].fingerprint():
        return open_model(content, backend, threads, inference)
    import pickle

    from_program = importlib.import_module("ebmdsl.runtime.compiled").from_program
    return from_program(pickle.loads(program), content, "<pickle>", backend, None, threads, inference)


def open_inference(options: dict[str, Any]) -> Any:
    """The `Inference` with these options. One that a later version adds takes its default."""
    return sys.modules["ebmdsl"].Inference(**options)


def upgrade_layer_state(state: dict[str, Any], attributes: Collection[str]) -> dict[str, Any]:
    """The state of a `torch.Layer` of 0.1.0, in the form that `Layer.__getstate__` gives now.

    That version pickled a whole `Model`, and apart from it the entries of the sparse parameters. `attributes` are the
    names that the class has now. A parameter that one of them would hide gets an underscore, as in a new layer.
    """
    del state["_twins"]
    shared = state.pop("_model").engine  # the same pickle may hold this model for the user too
    engine = shared.with_params(shared.params.with_vocabulary(shared.vocabulary))
    for name, pattern in state.pop("_patterns").items():
        engine.params.reset(name, pattern)

    def unhidden(name: str) -> str:
        return f"{name}_" if name in attributes or name == "zero_infinity" else name

    paths = {name: (unhidden(first), *rest) for name, (first, *rest) in state.pop("_paths").items()}
    for registry in ("_parameters", "_modules"):
        state[registry] = {unhidden(name): value for name, value in state[registry].items()}
    stored = {"model": engine.pickled_arguments(), "paths": paths, "entries": state.pop("_entries")}
    return {"zero_infinity": False, **state, "_ebmdsl": stored}


class _RemovedModuleFinder:
    """Imports the `_REMOVED_MODULES`. It comes last in `sys.meta_path`, so only an import that would fail asks it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _REMOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks Python for a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        for name in _REMOVED_MODULES[module.__name__]:
            setattr(module, name, getattr(sys.modules["ebmdsl"], name))


sys.meta_path.append(_RemovedModuleFinder())
