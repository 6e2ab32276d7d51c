"""Building standalone C libraries into one program, and holding its answers against Python's.

`python -m tests.support.standalone KIND FIRST STOP` checks those seeds of the random models of a kind: discrete, nets
or charts.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.synthetic import synthetic_sample
from ebmdsl.program.schema import length_of
from ebmdsl.standalone.c_text import c_string
from ebmdsl.standalone.chain import ChainSolver
from ebmdsl.standalone.program import NotServedError
from tests.support.paths import ROOT
from tests.support.random_charts import RandomChart
from tests.support.random_models import RandomModel
from tests.support.random_nets import RandomNetModel

WARNINGS = ["-Wall", "-Wextra", "-Werror", "-fwrapv", "-ffp-contract=off"]
# The second and the last flag build quickest. Without the last, UBSan says what it found.
SANITIZED = [
    "cc",
    "-O0",
    "--param=asan-instrumentation-with-call-threshold=0",
    "-fsanitize=address,undefined",
    "-fsanitize-undefined-trap-on-error",
]
RANKS, BETA = 4, 0.7
BAD_INPUT, IMPOSSIBLE = 1, 2
WORDS = {"word": ["a", "B", "cd", "a"], "pos": ["a", "a", "B", "cd"]}
TAGS = ["B-NP", "I-NP", "O", "B-VP"]
# Enough to learn a vocabulary from.
TRAINING = {
    "chunk": [
        WORDS | {"tag": TAGS},
        WORDS | {"tag": ["I-VP", "B-PP", "I-PP", "B-ADJP"]},
        WORDS | {"tag": ["I-ADJP"] * 4},
    ],
    "semi_markov": [WORDS | {"chunk": TAGS}],
    "crfsuite": [{"x": [["a"], ["B", "a"], ["cd"]], "y": ["N", "V", "D"]}],
    "cky": [{"word": ["a", "B"], "label": [["NP", "S"], ["none", "VP"]]}],
    "g2p": [{"letter": ["a", "B", "cd"], "phones": ["AH", "B", "K"]}],
    "grammar": [{"word": ["a", "B", "cd"]}],
}
SMALLER = {"next_word": {"words": 30}, "hybrid": {"S": 2}, "ocr_net": {"hidden": 9}, "faces": {"side": 21}}
PRINTING = r"""
#include <math.h>
#include <stdio.h>
static inline void real(double x) { if (isfinite(x)) printf("%.17g", x); else printf("NaN"); }
static inline void reals(const char *key, const double *at, size_t count) {
  printf(",\"%s\":[", key);
  for (size_t n = 0; n < count; n++) fputs(n ? "," : "", stdout), real(at[n]);
  printf("]");
}
static inline void integers(const char *key, const int32_t *at, size_t count) {
  printf(",\"%s\":[", key);
  for (size_t n = 0; n < count; n++) printf(n ? ",%d" : "%d", (int)at[n]);
  printf("]");
}
"""


class Case(NamedTuple):
    """A model in float64, and samples that also give each size."""

    model: Any
    samples: list[dict[str, Any]]


def run(command, cwd=None, stdin=None):
    done = subprocess.run(
        command, cwd=cwd, input=stdin and stdin.encode(), capture_output=True, timeout=2000, check=False
    )
    assert done.returncode == 0, f"{command}\n{done.stderr[-5000:].decode(errors='replace')}"
    return done.stdout.decode()


def randomise(model, seed=0, scale=0.7):
    """Gives every entry that exists a random value. Those of a net keep their scale."""
    random, params = np.random.default_rng(seed), model.engine.params
    for name in params:
        pattern, values = params.stored(name)
        spread = 1 / math.sqrt(math.prod(values.shape[1:])) if "." in name else scale
        params.store(name, pattern, (spread * random.normal(size=values.shape)).astype(np.float32))
    return model


def with_vocabulary(model, samples):
    if model.engine.program.schema.is_open or any(each.sparse for each in model.engine.program.schema.parameters):
        with warnings.catch_warnings(action="ignore"):
            model.fit(samples, optimizer="sgd", epochs=0, skip_impossible=True)
    return model


def synthetic(model, sizes, seed=0):
    """Samples of these sizes with random inputs."""
    schema, random = model.engine.program.schema, np.random.default_rng(seed)
    kept = {*schema.sizes, *(field.name for field in schema.with_role("input"))}
    made = (synthetic_sample(schema, size, model.engine.vocabulary, random) for size in sizes)
    return [{name: value for name, value in sample.items() if name in kept and name.isidentifier()} for sample in made]


def _flat(values, depth):
    return [item for row in values for item in _flat(row, depth - 1)] if depth else [values]


def _features(row, prefix):
    values = f"(const double[]){{{', '.join(map(repr, [*row.values(), 0]))}}}" if isinstance(row, dict) else "NULL"
    return f"{{{len(row)}, (const char *const[]){{{', '.join([*map(c_string, row), 'NULL'])}}}, {values}}}"


def input_literal(model, sample, prefix):
    """The C of a sample. Its members have the model's own names."""
    schema, members = model.engine.program.schema, []
    for field in schema.with_role("input"):
        items = _flat(sample[field.name], len(field.shape))
        is_named = field.kind == "label" and not isinstance(model.engine.vocabulary.labels(field.values), range)
        if field.kind == "features":
            c_type, texts, last = f"{prefix}_features", [_features(row, prefix) for row in items], "{0, NULL, NULL}"
        elif field.kind == "text" or is_named:
            c_type, texts, last = "char *const", [c_string(str(item)) for item in items], "NULL"
        else:
            c_type, number, last = ("double", float, "0") if field.kind == "real" else ("int64_t", int, "0")
            texts = [repr(number(item)) for item in items]
        value = f"(const {c_type}[]){{{', '.join(texts) or last}}}" if field.shape else texts[0]
        members.append(f".{field.name} = {value}")
    members += [f".{size} = {sample[size]}" for size in schema.sizes if size.isidentifier()]
    return f"({prefix}_input){{{', '.join(members) or '0'}}}"


def _count(model, field, sample):
    return math.prod(length_of(extent, sample) for extent in field.shape)


def _width(model, field, sample):
    return len(model.vocabulary(field.values)) if field.kind == "label" else length_of(field.values, sample)


def _queries(model, name, has_spans):
    """A C function that prints, as a line of JSON, all that the library says of a sample."""
    program, answer, marginals = model.engine.program, [], []
    for n, field in enumerate(program.schema.with_role("output", "latent")):
        count = f"a->{field.name}_length" if field.is_sequence else f"counts[{2 * n}]"
        answer.append(f'integers("{field.name}", {"" if field.shape else "&"}a->{field.name}, {count});')
        marginals += [] if field.is_sequence else [f'reals("{field.name}", p->{field.name}, counts[{2 * n + 1}]);']
    if lattice := program.lattice:
        answer.append(f'integers("{lattice.name}", a->{lattice.name}, a->{lattice.name}_length * {len(lattice.axes)});')
        marginals.append(f'reals("{lattice.name}", p->{lattice.name}, states);')
    spans = f"""
      {name}_span *spans;
      if ({name}_spans(model, &input, &spans, &count, NULL)) return 1;
      printf(",\\"spans\\":[");
      for (size_t n = 0; n < count; n++)
        printf("%s[%d,%d,\\"%s\\",%.17g]", n ? "," : "", (int)spans[n].start, (int)spans[n].stop,
               {name}_kinds[spans[n].kind], spans[n].probability);
      printf("]"), {name}_free(spans);"""
    return f"""
    static void show_{name}(const {name}_answer *a, const size_t *counts) {{
      printf("{{\\"energy\\":"), real(a->energy), (void)counts; {" ".join(answer)} printf("}}");
    }}
    static int ask_{name}(const {name}_model *model, {name}_input input, const size_t *counts, size_t states) {{
      {name}_error error; {name}_answer *best, *ranked; {name}_probabilities *p; double value; size_t count;
      const int status = {name}_predict(model, &input, &best, &error);
      if (status) return printf("{{\\"status\\":%d}}\\n%s\\n", status, error.message), 0;
      if ({name}_nbest(model, &input, {RANKS}, &ranked, &count, NULL)
          || {name}_free_energy(model, &input, 1, &value, NULL)
          || {name}_marginals(model, &input, {BETA}, &p, NULL)) return 1;
      printf("{{\\"status\\":0,\\"best\\":"), show_{name}(best, counts), printf(",\\"ranked\\":[");
      for (size_t n = 0; n < count; n++) fputs(n ? "," : "", stdout), show_{name}(ranked + n, counts);
      printf("],\\"free_energy\\":"), real(value);
      printf(",\\"marginals\\":{{\\"free_energy\\":"), real(p->free_energy);
      {" ".join(marginals)} printf("}}"), (void)states;
      {spans if has_spans else ""}
      return printf("}}\\n\\n"), {name}_free(best), {name}_free(ranked), {name}_free(p), 0;
    }}"""


def _expected(model, sample, has_spans):
    """What Python says of a sample, or the error that it raises."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return {
                "best": model.predict([sample], spans=has_spans)[0],
                "ranked": model.nbest([sample], RANKS)[0],
                "free_energy": model.free_energy([sample])[0],
                "tempered": model.free_energy([sample], BETA)[0],
                "marginals": model.marginals([sample], BETA)[0],
            }
        except (ebmdsl.DataError, ebmdsl.NumericError) as error:
            return error


def _values(model, found):
    """An answer of the C with each variable's labels, flat."""
    fields = model.engine.program.schema.with_role("output", "latent")
    labels = {f.name: model.vocabulary(f.values) for f in fields if f.kind == "label"}
    return {f.name: [labels[f.name][v] if f.name in labels else v for v in found[f.name]] for f in fields}


def _assert_same_answer(model, sample, found, wanted, is_tied):
    program, values = model.engine.program, _values(model, found)
    assert_allclose(found["energy"], wanted.energy, rtol=1e-9, atol=1e-9)
    outputs = program.schema.with_role("output")
    if not is_tied:
        assert all(values[f.name] == _flat(wanted[f.name], len(f.shape)) for f in outputs), (values, wanted)
    elif model.latents == "min":  # then the C's own outputs must have that energy
        shapes = {f.name: [-1] if f.is_sequence else [length_of(n, sample) for n in f.shape] for f in outputs}
        given = {name: np.array(values[name], object).reshape(shape).tolist() for name, shape in shapes.items()}
        assert_allclose(model.energy([sample | given])[0], found["energy"], rtol=1e-9, atol=1e-9)


def _assert_same_path(model, found, wanted, marginals):
    """A path that the two sides do not share must be a tied one, so its states must at least be possible."""
    lattice = model.engine.program.lattice
    places = [None if domain is None else model.vocabulary(domain) for domain in lattice.axes]
    states = np.reshape(found[lattice.name], (-1, len(places)))
    named = [
        [n if labels is None else [*labels, None][n] for n, labels in zip(s, places, strict=True)]
        for s in states.tolist()
    ]
    assert (marginals[tuple(states.T)] > 0).all()
    return [state[0] if len(places) == 1 else state for state in named] == wanted[lattice.name]


def _assert_agrees(model, sample, found, message, wanted):
    """Returns whether the answer is the very same, with its latents and its path."""
    if isinstance(wanted, Exception):
        assert found["status"] == (IMPOSSIBLE if isinstance(wanted, ebmdsl.ImpossibleError) else BAD_INPUT), wanted
        return True
    assert found["status"] == 0, message
    energies = [answer.energy for answer in wanted["ranked"]]
    assert len(found["ranked"]) == len(energies)
    for rank, answer in enumerate(wanted["ranked"]):
        is_tied = np.isclose(energies, answer.energy, rtol=1e-9, atol=1e-9).sum() > 1 or rank == RANKS - 1
        _assert_same_answer(model, sample, found["ranked"][rank], answer, is_tied)
        if not rank:
            _assert_same_answer(model, sample, found["best"], wanted["best"], is_tied)
    outputs = model.engine.program.schema.with_role("output")
    assert len({tuple(tuple(each[f.name]) for f in outputs) for each in found["ranked"]}) == len(energies)
    assert_allclose(found["free_energy"], wanted["free_energy"], rtol=1e-9, atol=1e-9)
    assert_allclose(found["marginals"]["free_energy"], wanted["tempered"], rtol=1e-9, atol=1e-9)
    for name, table in wanted["marginals"].items():
        assert_allclose(found["marginals"][name], table.reshape(-1), atol=1e-8)
    values = _values(model, found["best"])
    is_same = all(row == np.ravel(np.array(wanted["best"][name], object)).tolist() for name, row in values.items())
    if "spans" in found and is_same:
        assert [span[:3] for span in found["spans"]] == [list(span[:3]) for span in wanted["best"].spans]
        assert_allclose([span[3] for span in found["spans"]], [span[3] for span in wanted["best"].spans], atol=1e-8)
    if lattice := model.engine.program.lattice:
        is_same &= _assert_same_path(model, found["best"], wanted["best"], wanted["marginals"][lattice.name])
    return is_same


def check(cases, folder, compiler=SANITIZED, runner=()):
    """Builds one program of all the cases' libraries, runs it, and compares. The models' names must differ.

    Returns for each sample whether the best answer was the very same, which it may fail to be only where energies tie.
    """
    sources, texts, calls, expected = [], [], [], []
    for model, samples in cases:
        header, source, _, _, weights = model.write_c(Path(folder, model.name))
        name, has_spans = header.stem, "_spans(" in header.read_text()
        sources.append(source)
        texts += [f'#include "{header}"', PRINTING * (not texts), _queries(model, name, has_spans)]
        calls.append(f"{{ {name}_model *model; if ({name}_load({c_string(str(weights))}, &model, NULL)) return 2;")
        for sample in samples:
            wanted, lattice = _expected(model, sample, has_spans), model.engine.program.lattice
            expected.append((model, sample, wanted))
            fields = model.engine.program.schema.with_role("output", "latent")
            sizes = [(0, 0) if f.is_sequence else (_count(model, f, sample), _width(model, f, sample)) for f in fields]
            counts = ", ".join([*(f"{count}, {count * width}" for count, width in sizes), "0"])
            states = wanted["marginals"][lattice.name].size if lattice and isinstance(wanted, dict) else 0
            arguments = f"{input_literal(model, sample, name)}, (size_t[]){{{counts}}}, {states}"
            calls.append(f"if (ask_{name}(model, {arguments})) return 3;")
        calls.append(f"{name}_free(model); }}")
    (main := Path(folder, "main.c")).write_text("\n".join([*texts, "int main(void) {", *calls, "return 0; }\n"]))
    run([*compiler, *WARNINGS, "-o", program := Path(folder, "program"), main, *sources, "-lm"])
    lines, same = run([*runner, program]).split("\n"), []
    for (model, sample, wanted), line, message in zip(expected, lines[:-1:2], lines[1::2], strict=True):
        try:
            same.append(_assert_agrees(model, sample, json.loads(line), message, wanted))
        except AssertionError as error:
            error.add_note(f"{model.engine.source.text}\n{sample}\n{line[:2000]}")
            raise
    return same


def compiled(source, name, **constants):
    """A model in float64 on NumPy."""
    with warnings.catch_warnings(action="ignore"):
        return ebmdsl.compile(source=f"model {name}\n{source}", backend="numpy", dtype="float64", consts=constants)


def bundled(name):
    """One of the bundled models, with random parameters and inputs."""
    with warnings.catch_warnings(action="ignore"):
        model = ebmdsl.compile(ROOT / f"models/{name}.ebm", "numpy", "float64", consts=SMALLER.get(name, {}))
    model = randomise(with_vocabulary(model, TRAINING.get(name)))
    return Case(model, synthetic(model, [6, 3, 1, 0] if model.engine.program.schema.sizes else [1]))


def random_case(kind, seed):
    """A random model with random parameters; None if it is no chain or chart."""
    if kind == "charts":
        made = RandomChart(seed)
        samples = [{"x": made.random.normal(size=size), "T": size} for size in (3, 1, 0, 5)]
        return Case(randomise(compiled(made.source, f"chart{seed}"), seed), samples)
    made = (RandomNetModel if kind == "nets" else RandomModel)(seed)
    model = compiled(made.source, f"{kind}{seed}")
    try:
        ChainSolver.of(model.compilation.graph)
    except NotServedError:
        return None
    samples = [{"T": len(sample["x"]), "N": len(sample["v"])} | sample for sample in made.samples]
    if model.engine.program.schema.is_open:
        with warnings.catch_warnings(action="ignore"):
            model.fit([samples[0] | {"s": 0}], loss="0 * s", optimizer="sgd", epochs=0)
    return Case(randomise(model, seed), samples)


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        with tempfile.TemporaryDirectory() as temporary:
            if case := random_case(sys.argv[1], seed):
                print(seed, check([case], temporary, os.environ.get("CC", " ".join(SANITIZED)).split()), flush=True)
