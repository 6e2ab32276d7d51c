"""NVIDIA's own compiler takes the CUDA of every bundled model, down to machine code. That needs no GPU."""

import ctypes
import functools
import re
from dataclasses import dataclass

import numpy as np
import pytest

import ebmdsl
from ebmdsl.backends.cuda import loops
from ebmdsl.backends.cuda.device import NVRTC_OPTIONS
from ebmdsl.backends.loops import Unit
from ebmdsl.inference.generated.cuda import recurrence_source
from ebmdsl.inference.graph.cuda.sweep_source import sweep_source
from ebmdsl.inference.graph.task import MOST_SWEPT_VALUES
from tests.support.c_sources import cuda_sources
from tests.support.paths import ROOT

MODELS = sorted((ROOT / "models").glob("*.ebm"))
# CuPy adds -ftz. Warning 177 is of unused functions, which the shared headers have.
OPTIONS = (*NVRTC_OPTIONS, "-ftz=true", "--diag-suppress=177", "--ptxas-options=-v")
REGISTERS_IN_A_FULL_BLOCK = 65536 // 1024
# CUDA reserves a kernel's local frame for every thread that the device can hold. It starts with this much for each.
LARGEST_FRAME = 1024


@dataclass
class Built:
    log: str
    ptx: str
    cubin: bytes


@functools.cache
def nvrtc():
    from cuda.pathfinder import load_nvidia_dynamic_lib  # CuPy finds it in the same way

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


def build(name, source, architecture, *more_options):
    def output(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        getattr(nvrtc(), f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    program = ctypes.c_void_p()
    options = [o.encode() for o in (*OPTIONS, f"-arch={architecture}", *more_options)]
    assert not nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), name.encode(), 0, None, None)
    try:
        status = nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        log = output("ProgramLog").decode()
        assert not status, log
        return Built(log, output("PTX").decode(), output("CUBIN"))
    finally:
        nvrtc().nvrtcDestroyProgram(ctypes.byref(program))


def unbounded_and_heavy(built):
    """Kernels that a GPU would refuse to launch in large blocks, for want of registers. The emulator cannot tell."""
    used = re.findall(r"Compiling entry function '(\w+)'.*?Used (\d+) registers", built.log, re.DOTALL)
    bounded = re.findall(r"\.entry (\w+)\([^)]*\)\s*\.maxntid", built.ptx)
    assert len(used) == built.ptx.count(".entry ") > 0
    return [name for name, registers in used if int(registers) > REGISTERS_IN_A_FULL_BLOCK and name not in bounded]


def local_frames(built):
    """By function, the bytes of local memory that a thread needs."""
    found = re.findall(r"Function properties for (\w+)\s+(?:ptxas\W+)?(\d+) bytes stack frame", built.log)
    assert len(found) >= built.ptx.count(".entry ")
    return {name: int(size) for name, size in found}


def check_each_once(models, dtype, architecture, is_optimised=True):
    names = {}
    for path in models:
        sources = cuda_sources(ebmdsl.compile(path, backend="cuda", dtype=dtype))
        assert sources and all(name.endswith(".cu") for name in sources)
        names |= {source: name for name, source in sources.items()}
    for source, name in names.items():
        built = build(name, source, architecture, *([] if is_optimised else ["--Ofast-compile=max"]))
        assert built.cubin.startswith(b"\x7fELF") and "warning" not in built.log, built.log
        assert ".entry _Z" not in built.ptx, f'CuPy finds a kernel of {name} only if it is extern "C"'
        if is_optimised:
            assert unbounded_and_heavy(built) == [], f"these kernels of {name} need __launch_bounds__"
            assert max(local_frames(built).values()) <= LARGEST_FRAME // 4, local_frames(built)


def test_every_model_compiles_for_sm_75():
    check_each_once(MODELS, "float32", "sm_75")


def test_every_model_compiles_for_sm_90():
    """The optimiser takes most of the time, and has seen the same source for sm_75."""
    check_each_once(MODELS, "float32", "sm_90", is_optimised=False)


def test_a_chain_and_a_graph_compile_in_float64():
    check_each_once(
        [path for path in MODELS if path.stem in ("ocr", "denoise")], "float64", "sm_90", is_optimised=False
    )


@pytest.mark.parametrize(
    ("name", "over", "dtype", "flags"),
    [
        ("warp", "all", np.float32, "000"),
        ("rna", "all", np.float64, "110"),
        ("rna", "all", np.float32, "001"),
        ("ctc", "truth", np.float32, "100"),
    ],
)
def test_a_generated_recurrence_compiles(name, over, dtype, flags):
    recurrence = ebmdsl.compile(ROOT / "models" / f"{name}.ebm").engine.program.lattice.recurrence.by_set[over]
    semiring = "#define EBM_SUMS {}\n#define EBM_COUNTS {}\n#define EBM_WRONG {}\n".format(*flags)
    source = recurrence_source(recurrence, semiring, np.dtype(dtype))
    built = build(f"{name}.cu", source, "sm_75", *loops.NVRTC_OPTIONS)
    assert "warning" not in built.log and ".entry _Z" not in built.ptx and unbounded_and_heavy(built) == [], built.log


def generated_source(name, dtype):
    """All of a bundled model's generated kernels as one unit. NVRTC takes a while to start."""
    files = ebmdsl.compile(ROOT / "models" / f"{name}.ebm", backend="cuda").compilation.fused_sources("cu")
    units = "\n".join(text for file, text in files.items() if file.endswith(".cu"))
    return Unit(lambda _: units).source("cu", np.dtype(dtype))


def test_the_generated_kernels_of_every_model_compile():
    for path in MODELS:
        source = generated_source(path.stem, np.float32)
        built = build(f"{path.stem}.cu", source, "sm_90", *loops.NVRTC_OPTIONS, "--Ofast-compile=max")
        assert "warning" not in built.log and ".entry _Z" not in built.ptx, built.log


@pytest.mark.parametrize(("name", "dtype"), [("stereo", np.float32), ("siamese", np.float64)])
def test_generated_kernels_keep_all_in_registers_and_round_each_product(name, dtype):
    built = build(f"{name}.cu", generated_source(name, dtype), "sm_75", *loops.NVRTC_OPTIONS)
    assert unbounded_and_heavy(built) == [] and not any(local_frames(built).values()), built.log
    assert not re.search(r"\bmul(\.ftz)?\.f(32|64)", built.ptx), "a product without .rn may be contracted"


def test_local_frames_stay_small_at_the_most_labels():
    """Only the sweeps hold whole rows of labels. No other source grows with their number."""
    built = build("sweep.cu", sweep_source(np.dtype(np.float64), MOST_SWEPT_VALUES), "sm_90")
    assert max(local_frames(built).values()) <= LARGEST_FRAME, local_frames(built)


def test_faults_that_the_emulator_would_pass_are_caught():
    with pytest.raises(AssertionError, match="__builtin_prefetch"):
        build("host.cu", 'extern "C" __global__ void host() { __builtin_prefetch(0); }', "sm_75")
    heavy = """extern "C" __global__ void %s heavy(volatile float *x) {
        float kept[100];
        _Pragma("unroll") for (int i = 0; i < 100; i++) kept[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 100; i++) x[i] = kept[99 - i];
    }"""
    assert unbounded_and_heavy(build("heavy.cu", heavy % "", "sm_75")) == ["heavy"]
    assert unbounded_and_heavy(build("heavy.cu", heavy % "__launch_bounds__(256)", "sm_75")) == []
    assert local_frames(build("heavy.cu", heavy % "__launch_bounds__(1024)", "sm_75"))["heavy"] > 100
