"""The pseudo-likelihood of a Potts model on protein-like sequences, beside PyTorch's one-hot products."""

import numpy as np
import torch

import ebmdsl
from benchmarks.report import Row, require, side_by_side

SEQUENCES, LENGTH, LETTERS = 1000, 100, 21
DECLARATIONS = f"""
const L = {LENGTH}
domain AA = {LETTERS}
output s[L] : AA
param h[L, AA]
param J[L, L, AA, AA]
regularizer 0.01 * sqnorm(J) + 0.001 * sqnorm(h)
"""
# The joint model, whose conditionals the loss derives.
JOINT = {
    "`potts` under `pseudo_likelihood()`": """
factor field for i in L: h[i, s[i]]
factor couple for i in L, j in i: J[i, j, s[i], s[j]]
""",
    "`potts` as one sum, under `pseudo_likelihood()`": """
factor all_sites: sum(h[i, s[i]] for i in L) + sum(J[j, i, s[j], s[i]] for i in L for j in L if i < j)
""",
}
# The conditionals by hand: the sequence is given twice, as the input x and as the output.
BY_SITE = {
    "`potts_by_site`": """
factor field for i in L: h[i, s[i]]
factor couple for i in L: sum(J[i, j, s[i], x[j]] + J[j, i, x[j], s[i]] for j in L if j != i)
""",
    "`potts_by_site` with symmetric couplings in a `let`": """
let K[i in L, j in L, a in AA, b in AA] = (J[i, j, a, b] + J[j, i, b, a]) * (i != j)
factor site for i in L: h[i, s[i]] + sum(K[i, j, s[i], x[j]] for j in L)
""",
}


def potts(data, threads):
    sources = {work: f"{DECLARATIONS}{factors}loss pseudo_likelihood()" for work, factors in JOINT.items()}
    return beside_pytorch(sources, ["s"], torch.ones(LENGTH, LENGTH).tril(-1), threads)


def potts_by_site(data, threads):
    sources = {work: f"{DECLARATIONS}{factors}input x[L] : AA\nloss nll()" for work, factors in BY_SITE.items()}
    return beside_pytorch(sources, ["x", "s"], 1 - torch.eye(LENGTH), threads)


def beside_pytorch(sources, names, is_read, threads):
    """The sequences are given under each of the `names`. `is_read` marks the pairs [i, j] of J that the models read."""
    if threads:
        torch.set_num_threads(threads)
    random = np.random.default_rng(0)
    sequences = random.integers(LETTERS, size=(SEQUENCES, LENGTH))
    h = random.normal(0, 0.1, (LENGTH, LETTERS)).astype(np.float32)
    couplings = random.normal(0, 0.02, (LENGTH, LENGTH, LETTERS, LETTERS)).astype(np.float32)
    # PyTorch gets its couplings in the layout that suits its product: [i, a, j, b].
    fields = torch.tensor(h, requires_grad=True)
    matrix = torch.tensor(couplings.transpose(0, 2, 1, 3).reshape(h.size, h.size), requires_grad=True)
    mask = torch.kron(is_read, torch.ones(LETTERS, LETTERS))

    def theirs():
        labels = torch.from_numpy(sequences)
        one_hot = torch.nn.functional.one_hot(labels, LETTERS).float().reshape(SEQUENCES, -1)
        read = matrix * mask
        energies = one_hot @ (read + read.T) + fields.reshape(-1)
        loss = torch.nn.functional.cross_entropy(-energies.reshape(-1, LETTERS), labels.reshape(-1), reduction="sum")
        loss = loss / SEQUENCES + 0.01 * matrix.square().sum() + 0.001 * fields.square().sum()
        return loss.item(), torch.autograd.grad(loss, [matrix, fields])[0]

    their_loss, their_gradient = theirs()
    wanted = their_gradient.numpy().reshape(LENGTH, LETTERS, LENGTH, LETTERS).transpose(0, 2, 1, 3)
    for work, source in sources.items():
        model = ebmdsl.compile(source=source, threads=threads)
        model.params["h"], model.params["J"] = h, couplings

        def ours(model=model):
            return model.loss_and_grad(dict.fromkeys(names, sequences))

        loss, gradients = ours()
        error = np.abs(gradients["J"] - wanted).max()
        require(abs(loss / their_loss - 1) < 1e-5 and error < 1e-5, f"loss {their_loss}, {loss}; gradients {error}")
        agreement = f"loss {their_loss:.3f}, {loss:.3f}; gradients within {error:.0e}"
        yield Row(f"{work}, a gradient on 1,000 sequences", "PyTorch", *side_by_side(theirs, ours), agreement)
