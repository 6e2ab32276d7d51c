"""`ebmdsl doctor`: what it finds, and that only a back end which is there and wrong makes it fail."""

import dataclasses
import json

import numpy as np
import pytest

from ebmdsl.backends import build
from ebmdsl.backends.native import NativeKernels
from ebmdsl.cli import doctor
from ebmdsl.errors import BackendError
from ebmdsl.inference.chain.kernels.native import NativeChainKernels
from tests.support.commands import run_ebmdsl


@pytest.fixture
def no_device(monkeypatch):
    def fail():
        raise BackendError("no GPU was found; plug one in")

    monkeypatch.setattr(doctor, "the_device", fail)


def examine(capsys, fails=False):
    if fails:
        with pytest.raises(SystemExit) as caught:
            doctor.doctor(as_json=True)
        assert caught.value.code == 1
    else:
        doctor.doctor(as_json=True)
    result = json.loads(capsys.readouterr().out)
    assert result["ok"] != fails
    return result["backends"]


def test_every_back_end_agrees_with_the_reference(cuda, capsys):
    backends = examine(capsys)
    for own in backends.values():
        assert own["status"] == "ok" and len(own["differences"]) == 3 and max(own["differences"].values()) < 1e-4
    assert "sm_" in backends["cuda"]["found"] and "CuPy" in backends["cuda"]["found"]


def test_missing_back_ends_come_with_their_remedies_and_are_no_failure(tmp_path):
    (tmp_path / "file").touch()
    environment = {"CC": "no-such-compiler", "CUDA_VISIBLE_DEVICES": "", "EBMDSL_CACHE": str(tmp_path / "file/cache")}
    result = run_ebmdsl("doctor", cwd=tmp_path, **environment)
    for words in ("c: missing", "'no-such-compiler', was not found; install gcc", "cuda: missing", "EBMDSL_CACHE"):
        assert words in result.stdout
    assert not result.stderr


def test_a_compiler_that_fails_is_a_failure(no_device, capsys, monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setattr(build, "_loaded", {})
    backends = examine(capsys, fails=True)
    assert backends["c"]["status"] == "broken" and "'false' failed" in backends["c"]["problem"]
    assert backends["cuda"]["status"] == "missing" and "plug one in" in backends["cuda"]["problem"]


def test_wrong_answers_are_a_failure(no_device, capsys, monkeypatch):
    def too_high(*arguments, right=NativeChainKernels.forward):
        result = right(*arguments)
        return dataclasses.replace(result, values=result.values + 0.5)

    monkeypatch.setattr(NativeChainKernels, "forward", too_high)
    with pytest.raises(SystemExit):
        doctor.doctor()
    text = capsys.readouterr().out
    assert "c: disagrees" in text and "a chain with sparse features    5.0e-01" in text


def test_an_error_of_any_kind_is_reported(no_device, capsys, monkeypatch):
    monkeypatch.setattr(NativeKernels, "sparse_product", lambda *_: np.zeros(1)[2])
    own = examine(capsys, fails=True)["c"]
    assert own["status"] == "broken" and own["problem"].startswith("IndexError")
