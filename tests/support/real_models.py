"""Models with real variables that between them take every path of the native call, and random samples for each."""

import numpy as np

MODELS = {
    "chain": """
size T
input  x[T] : real
latent z[T] : real[2]
output y[T] : real
param A[2, 2]
param c[2]
param s
factor start: sqnorm(z[0]) / 2 + s ** 2
factor move for t in T: sqnorm(z[t] - tanh(A) @ z[t-1] / 2) / 2
factor see for t in T: (y[t] - dot(c, z[t]) - x[t]) ** 2 * exp(s * tanh(x[t])) + s * x[t]
loss nll(beta = 0.5)
""",
    "uniform chain": """
size T
input  x[T] : real
output y[T] : real
param s
factor see for t in T: (y[t] - x[t]) ** 2
factor bend for t in T: exp(s) * (y[t+1] - 2 * y[t] + y[t-1]) ** 2
loss nll()
""",
    "norms": """
input  x : real
output y : real[3]
output u : real[2]
net G = dense(4) >> tanh >> dense(5)
factor near: 2 * l1norm(G([x])[:3] - y)
factor round: sqrt(sqnorm(u - G([x])[3:]))
loss nll()
""",
    "mixture": """
input  x : real
latent z : 3
output y : real
param w[3]
param b[3]
factor f: (y - w[z] * x) ** 2 + b[z]
loss free_energy_loss()
""",
    "search": """
input  x : real
output y : real in [-1, 1]
net G = dense(4) >> tanh >> dense(1)
factor f: G([x, y])[0] + (y - x) ** 4
factor g: x
loss energy_loss()
""",
}


def samples(name, count, missing=0.0):
    random = np.random.default_rng(count)

    def reals(*shape, missing=0.0):
        return np.where(random.random(shape) < missing, np.nan, np.float32(random.uniform(-1, 1, shape)))

    def sample(length):
        if "chain" in name:
            return {"x": reals(length), "y": reals(length, missing=missing)}
        if name == "norms":
            return {"x": reals(), "y": reals(3, missing=missing), "u": reals(2) + 0 * reals(missing=missing)}
        return {"x": reals(), "y": reals(missing=missing)}

    lengths = np.full(count, 5) if name == "uniform chain" else random.integers(1, 7, size=count)
    return [sample(length) for length in lengths]
