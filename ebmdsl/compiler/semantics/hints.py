"""Hints for a name that nothing declares: what a name from another tool is called here, or else a near match."""

from collections.abc import Collection

from ebmdsl.errors import did_you_mean

# A typing slip rarely turns one short name into another, so a built-in must be closer than a name of the user's.
_CLOSE_TO_BUILT_IN = 0.78


def _table(*rows: tuple[str, str]) -> dict[str, str]:
    return {name: hint for names, hint in rows for name in names.split()}


# By name, in lower case and without underscores.
_NAMES = _table(
    ("inv inverse pinv", "write solve(A, b) for the inverse of A times b"),
    ("det slogdet", "logdet(A) is the logarithm of a determinant"),
    ("cholesky", "solve(A, b) and logdet(A) take the matrix itself"),
    ("norm", "sqnorm(x) is the sum of squares, and l1norm(x) that of absolute values"),
    ("matmul mm", "a product of matrices is written a @ b"),
    ("einsum tensordot outer", "write the indices out, as in sum(a[i, k] * b[k, j] for k in K)"),
    ("trace diag", "write the indices out, as in sum(A[k, k] for k in K)"),
    ("pow power square", "a power is written x ** 2"),
    ("ln", "log(x) is the natural logarithm"),
    ("log2 log10", "write log(x) / log(2), or likewise for another base"),
    ("log1p", "write log(1 + x), or softplus(z) for log(1 + exp(z))"),
    ("tan", "write sin(x) / cos(x)"),
    ("expit invlogit logistic", "that is sigmoid(x)"),
    ("logsigmoid", "write -softplus(-x)"),
    ("logaddexp", "write logsumexp([a, b])"),
    ("maximum amax fmax", "max(a, b) works element by element, and max(x) reduces an array"),
    ("minimum amin fmin", "min(a, b) works element by element, and min(x) reduces an array"),
    ("clip clamp", "write min(max(x, low), high)"),
    ("avg average", "that is mean(x)"),
    ("count", "a comparison is 0 or 1, so count with sum(y[t] == 1 for t in T)"),
    ("any", "write sum(CONDITION for k in K) > 0"),
    ("prod product", "write the product out, or take exp(sum(log(x)))"),
    ("floor round ceil", "int(x) rounds towards 0, and // divides whole numbers"),
    ("mod", "a remainder is written a % b"),
    ("xor", "for whole numbers write a ^ b, and for a parity sum(...) % 2"),
    ("where ifelse", "write 'a if condition else b'"),
    ("cat stack hstack concatenate", "concat(a, b) joins along the last axis, and [a, b] stacks"),
    ("onehot indicator", "index by the label, as in W[y], or compare, as in [y == k for k in K]"),
    ("length size", "len(x) is the length of an array's first axis, or of a text"),
    ("str string", "name(label) gives a label's text"),
    ("zeros ones", "a parameter starts at 0, or at a number, as in 'param w[3] = 1'"),
    ("eye identity", "write [[i == j for j in N] for i in N]"),
    ("argmax argmin viterbi decode", "the model gives only the energy; predict finds the labels with the least"),
    ("range enumerate", "loop over a size itself, as in 'for t in T'; edges and 'where' leave out the rest"),
    ("true false", "a condition is 1 or 0"),
    ("pi", "declare it: const pi = 3.141592653589793"),
    ("infinity infty", "that is inf"),
    ("np numpy torch jnp tf math nn", "functions need no prefix: write exp(x)"),
    ("same valid", 'a padding is text, so write it in quotes, as in "same"'),
    (
        "softmax logsoftmax",
        "a loss such as nll() normalises the energies itself; elsewhere write exp(z - logsumexp(z))",
    ),
    ("all wrong", "a set can only follow 'over', as in min(E over all); samples start from the labels: samples(truth)"),
    ("linear", "a linear layer is dense(n)"),
    ("conv conv3d", "the convolutions are conv1d(n, width) and conv2d(n, width)"),
    ("maxpool maxpool1d maxpool2d", "that is pool(width)"),
    ("avgpool avgpool1d avgpool2d", "that is mean_pool(width)"),
    ("flatten", "dense(n) flattens its input itself"),
    ("sequential", "join layers with >>, as in dense(10) >> tanh >> dense(2)"),
    ("leakyrelu gelu elu silu swish", "define it with fn, as in 'fn silu(x) = x * sigmoid(x)'; any fn can be a layer"),
    (
        "lstm gru rnn transformer attention dropout batchnorm layernorm",
        "build that in PyTorch, under ebmdsl.torch.Layer",
    ),
    ("crossentropy crossentropyloss nllloss loglikelihood likelihood mle crf", "that loss is nll()"),
    ("ctc ctcloss", "that is nll() on a lattice; see ebmdsl new NAME --from ctc"),
    ("mse mseloss squarederror", "put the squared error in a factor, and train with energy_loss()"),
    ("svm ssvm maxmargin", "that loss is structured_hinge(), or hinge() for a fixed margin"),
    ("cd pcd", "that loss is contrastive_divergence(steps = 1, persistent = 0)"),
    ("l1 l2 weightdecay", "write a statement such as 'regularizer 1e-3 * sqnorm(W)', or l1norm(W)"),
    ("normal gaussian multinormal", "a factor is an energy, so a Gaussian is 0.5 * ((y - mean) / deviation) ** 2"),
)
_TYPES = _table(
    ("float double float32 float64 number", "a real number's type is real"),
    ("vector matrix tensor array", "an array's type is written as in real[3, 4]"),
    ("str string word token", "a string's type is text"),
    ("integer long int32 int64", "an input's whole numbers are int; an output takes a count, as in 'output y : 10'"),
    ("bool boolean binary bit", "a variable with two values has the type 2"),
    ("categorical category enum label", "declare its values, as in 'domain Tag = {A, B}' or 'domain Tag = auto'"),
)
_ARGUMENTS = _table(
    ("axis dim", "reduce over one axis with a comprehension, as in sum(A[i, k] for k in K)"),
    ("kernelsize kernel poolsize", "the size of a window is called width"),
    ("outfeatures outchannels units filters", "that is the first argument, as in dense(10)"),
    ("infeatures inchannels inputshape inputdim", "leave it out; a layer finds the size of its input itself"),
    ("activation", "an activation follows its layer, as in dense(10) >> relu"),
)


def _key(name: str) -> str:
    return name.lower().replace("_", "")


def for_name(name: str, declared: Collection[str], built_in: Collection[str]) -> str | None:
    """A hint for an unknown name. The two lists hold only names of the kind that may stand in its place."""
    same = [known for known in (*declared, *built_in) if _key(known) == _key(name)]
    return (
        did_you_mean(name, same, cutoff=0)
        or _NAMES.get(_key(name))
        or did_you_mean(name, declared)
        or did_you_mean(name, built_in, _CLOSE_TO_BUILT_IN)
    )


def for_argument(name: str, formals: Collection[str]) -> str | None:
    """A hint for a keyword that is none of a function's `formals`."""
    return did_you_mean(name, formals, _CLOSE_TO_BUILT_IN) or _ARGUMENTS.get(_key(name)) or did_you_mean(name, formals)


def for_attribute(name: str) -> str:
    """A hint for a name after a dot, on a value that has none."""
    if name in ("T", "shape"):
        return "write transpose(A)" if name == "T" else "len(x) is the length of an array's first axis"
    return _NAMES.get(_key(name)) or "a function takes its argument in brackets, as in sum(x) or lower(word[t])"


def for_type(name: str, declared: Collection[str]) -> str:
    """A hint for an unknown type. `declared` has the domains, sizes and constants."""
    return (
        did_you_mean(name, [known for known in declared if _key(known) == _key(name)], cutoff=0)
        or _TYPES.get(_key(name))
        or did_you_mean(name, [*declared, "real", "int", "text", "features"])
        or "a type is real, int, text, features, a domain or a size"
    )
