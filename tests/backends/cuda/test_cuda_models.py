"""The CUDA back end through the public interface: training, arrays that stay on the device, and full memory."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.runtime import residency

CHAIN = """
domain Tag = 3
size T
input x[T] : real[4]
output y[T] : Tag
param W[Tag, 4]
param A[Tag, Tag]
factor emit for t in T: dot(W[y[t]], x[t])
factor link for t in T: A[y[t-1], y[t]]
loss nll()
regularizer 0.01 * (sqnorm(W) + sqnorm(A))
"""
TAGGER = """
domain Tag = auto
size T
input word[T] : text
output y[T] : Tag
features f[t in T] = {word[t], word[t-1], suffix(word[t], 1)}
sparse param W[f, Tag]
param V[f, Tag]
param A[Tag, Tag]
factor emit for t in T: dot(f[t], W[:, y[t]]) + dot(f[t], V[:, y[t]])
factor link for t in T: A[y[t-1], y[t]]
loss nll()
regularizer 0.01 * (sqnorm(W) + sqnorm(V) + sqnorm(A))
"""
RING = CHAIN.replace("A[y[t-1], y[t]]", "x[t, 0] ** 2 * A[y[t], y[(t+1) % T]]")
# Each kind of array operation that generated code has.
OPERATIONS = """
size T
const c = [0.5, -1.5, 2.0]
input x[T] : real[4]
input k[T] : 3
output y : 3
param W[3, 4] = normal(1)
let h[t in T] = tanh(W @ x[t])
factor pooled: logsumexp(h[t][y] for t in T) + max(h[t][y] for t in T) + mean(h[t][k[t]] * c[y] for t in T)
factor picked for t in T where x[t, 0] > 0: W[int(x[t, 1] > 0), y] * min(x[t]) + softmin(W[y] * x[t])
factor plain: (1.0 if y == 1 else 2.0) * c[y] + (1 if x[0, 0] > 0 else 3) + sigmoid(W[0, 0])
loss nll() + 0.1 * softplus(right) * x[0, 0]
"""


def samples(count=6, seed=0):
    random = np.random.default_rng(seed)
    made = []
    for length in random.integers(2, 6, count):
        x = random.normal(size=(length, 4))
        words = [f"w{int(row[0] > 0)}{int(row[1] > 0)}" for row in x]
        made.append({"x": x, "word": words, "y": x[:, :3].argmax(1).tolist()})
    return made


def both(source, **options):
    return [ebmdsl.compile(source=source, backend=backend, **options) for backend in ("c", "cuda")]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (CHAIN, {}),
        (CHAIN, {"freeze": "A", "optimizer": "adam", "learning_rate": 0.1, "average": True}),
        (CHAIN + "regularizer 0.05 * l1norm(W)", {}),
        (CHAIN, {"loss": "structured_hinge()", "optimizer": "bcfw", "epochs": 1}),  # later, rounding decides ties
        (TAGGER, {}),
        (TAGGER, {"optimizer": "sgd", "learning_rate": 0.1}),
        (TAGGER, {"optimizer": "adagrad", "learning_rate": 0.1, "freeze": "V"}),
        (TAGGER, {"loss": "perceptron()"}),
        (RING, {}),
        (CHAIN, {"loss": "expected_cost() + 0.1 * entropy()", "epochs": 2}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
def test_training_goes_as_on_the_cpu(cuda, source, options):
    cpu, gpu = both(source, dtype="float64")
    histories = [model.fit(samples(), valid=samples(3, 1), **({"epochs": 3} | options)) for model in (cpu, gpu)]
    assert_allclose(*([record["objective"] for record in history] for history in histories), rtol=1e-7)
    for name in cpu.params:
        assert_allclose(gpu.params[name].get(), cpu.params[name], atol=1e-7)


def test_every_array_operation_agrees(cuda):
    data = [sample | {"k": sample["y"], "y": sample["y"][0]} for sample in samples()]
    (expected, wanted), (value, found) = (m.loss_and_grad(data, inputs="x") for m in both(OPERATIONS))
    assert value == pytest.approx(expected, rel=1e-5)
    for name in wanted:
        assert found[name].dtype == np.float32
        assert_allclose(found[name], wanted[name], atol=1e-5)


def test_a_model_moves_between_back_ends(cuda, tmp_path):
    trained = ebmdsl.compile(source=TAGGER, backend="cuda")
    trained.fit(samples(), epochs=3)
    trained.save(tmp_path / "gpu.safetensors")
    for backend in ("c", "numpy"):
        loaded = ebmdsl.load(tmp_path / "gpu.safetensors", backend)
        assert loaded.predict(samples()) == trained.predict(samples())
        loaded.save(tmp_path / "cpu.safetensors")
    back = ebmdsl.load(tmp_path / "cpu.safetensors", "cuda")
    assert_allclose(back.free_energy(samples()), loaded.free_energy(samples()), rtol=1e-5)
    assert max(back.check_gradients(samples(2)).values()) < 1e-4


class Foreign:
    """Another library's array, which speaks only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def rectangular(count=8, length=5):
    random = np.random.default_rng(0)
    return random.normal(size=(count, length, 4)).astype(np.float32), random.integers(3, size=(count, length))


@pytest.mark.parametrize("wrap", [lambda array: array, Foreign], ids=["cupy", "dlpack"])
def test_device_arrays_go_in_and_come_out_with_no_copy(cuda, wrap):
    (cpu, gpu), (x, y) = both(CHAIN), rectangular()
    placed = cuda.cupy.asarray(x)
    cpu.params["W"], gpu.params["W"] = x[0, :3], wrap(placed[0, :3])
    data = gpu.read({"x": wrap(placed), "y": wrap(cuda.cupy.asarray(y))})
    assert data.columns["x"].data.ptr == placed.data.ptr
    expected = {"x": x, "y": y}
    assert_allclose(gpu.marginals(data)[3]["y"].get(), cpu.marginals(expected)[3]["y"], atol=1e-5)
    assert_allclose(gpu.free_energy(data).get(), cpu.free_energy(expected), rtol=1e-5)
    assert_allclose(gpu.probability(data).get(), cpu.probability(expected), rtol=1e-4)
    found, wanted = gpu.loss_and_grad(data, inputs="x")[1], cpu.loss_and_grad(expected, inputs="x")[1]
    for name in wanted:
        assert_allclose(found[name].get(), wanted[name], atol=1e-5)
    listed = [{"x": wrap(placed[n]), "y": y[n]} for n in range(len(x))]
    assert gpu.predict(listed) == cpu.predict(listed) == cpu.predict(data) == cpu.predict(expected)


def test_a_nan_on_the_device_is_named(cuda):
    x, _ = rectangular()
    x[2, 1, 3] = np.nan
    with pytest.raises(ebmdsl.DataError, match=r"sample 2: input x\[1, 3\] is NaN"):
        ebmdsl.compile(source=CHAIN, backend="cuda").read({"x": cuda.cupy.asarray(x)})


def test_host_arrays_come_in_by_dlpack():
    model, (x, y) = ebmdsl.compile(source=CHAIN), rectangular()
    model.params["W"] = Foreign(x[0, :3])
    assert_allclose(model.energy({"x": Foreign(x), "y": Foreign(y)}), model.energy({"x": x, "y": y}))


def test_planning_and_packaging_need_no_device(tmp_path, monkeypatch):
    monkeypatch.setattr("ebmdsl.backends.cuda.device.Device.__init__", lambda self: pytest.fail("CUDA started"))
    model = ebmdsl.compile(source=RING, backend="cuda")
    on_gpu, on_cpu = (line for line in model.plan.splitlines() if line.startswith("  On the"))
    assert "elimination, a level" in on_gpu and "graph cuts" in on_cpu
    model.write_package(tmp_path / "ring")
    assert "NEST energy_" in (tmp_path / "ring/energy.cu").read_text()
    ebmdsl.compile(source="output y : 2\nfactor f: y").write_package(tmp_path / "ring")
    assert not list((tmp_path / "ring").glob("*.cu"))


def leave_free(cuda, emulator, size):
    residency.clear_device()
    gc.collect()
    emulator.settings.capacity = cuda.cupy.get_default_memory_pool().used_bytes() + size


def long_samples(count):
    random = np.random.default_rng(0)
    return {"x": random.normal(size=(count, 60, 4)), "y": random.integers(3, size=(count, 60))}


@pytest.mark.parametrize("source", [CHAIN, RING], ids=["chain", "ring"])
def test_training_copies_the_data_once(cuda, emulator, source):
    model, traffic = ebmdsl.compile(source=source, backend="cuda"), []

    def count(record):
        traffic.append(emulator.counters.bytes_to_device + emulator.counters.bytes_to_host)
        emulator.counters.reset()

    data = long_samples(8)
    model.fit(data, epochs=3, callback=count)
    # A graph's clamps are 4 bytes a variable for each query; tables and indices stay where they are.
    assert traffic[0] > 4 * data["x"].size and traffic[2] < (1500 if source is CHAIN else 1500 + 24 * data["y"].size)


@pytest.mark.parametrize("source", [CHAIN, TAGGER], ids=["dense", "sparse"])
def test_data_too_large_for_the_device_takes_turns_in_smaller_blocks(cuda, emulator, source, monkeypatch):
    (cpu, gpu), data = both(source, dtype="float64"), long_samples(24)
    data["word"] = np.where(data["x"][..., 0] > 0, "up", "down")
    monkeypatch.setattr(
        "ebmdsl.runtime.residency.device_block_bytes", lambda: 1 << 30
    )  # as if memory went after the plan
    leave_free(cuda, emulator, 100 << 10)
    for model in (cpu, gpu):
        model.fit(data, epochs=1, optimizer="sgd", learning_rate=0.01, batch_size=24)
    assert_allclose(gpu.params["A"].get(), cpu.params["A"], atol=1e-10)
    packed = gpu.read(data)
    assert gpu.predict(packed) == cpu.predict(data) and gpu.loss_and_grad(packed)[0] == pytest.approx(
        cpu.loss_and_grad(data)[0]
    )
    assert len(packed.prepared.blocks) > 1


def test_too_little_memory_for_one_sample_or_for_the_parameters_says_so(cuda, emulator):
    leave_free(cuda, emulator, 4096)
    with pytest.raises(ebmdsl.BackendError, match="too little memory for one sample.*back end 'c'"):
        ebmdsl.compile(source=CHAIN, backend="cuda").loss_and_grad(long_samples(4))
    with pytest.raises(ebmdsl.BackendError, match="too little memory for this model"):
        ebmdsl.compile(source=CHAIN + "param B[5000]\nfactor big: B[0]", backend="cuda").predict(long_samples(1))
