"""What is fuzzed. A target takes a file's content and a scratch folder, and goes on to use what it has read."""

import contextlib
import functools
import gzip
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

import ebmdsl
from ebmdsl.data.formats.by_suffix import read_constant
from ebmdsl.data.formats.reading import Reading
from ebmdsl.inference.synthetic import synthetic_sample
from ebmdsl.runtime.trained_file import TrainedFile
from tests.support.file_pieces import pieces_of
from tests.support.images import read_image
from tests.support.paths import ROOT

STORED = ROOT / "tests/stored/version1.safetensors"
STORED_SAMPLES = json.loads(STORED.with_suffix(".json").read_text(encoding="utf-8"))["samples"]
SOURCES = {
    "tokens": """
        domain Tag = {O, B}
        size T
        input form[T] : text
        input head[T] : int
        output upos[T] : Tag
        factor f for t in T: (upos[t] == B) * (head[t] - len(form[t]))
    """,
    "mixed": """
        domain Kind = {a, 0.5}
        size T, N
        input x[T] : real[2]
        input link[T] : T
        input kind : Kind
        output y[T] : 3
        output z[N] : 2
        factor f for t in T: y[t] * x[link[t], 0] * (kind == a)
        factor g for n in N: z[n]
    """,
    "rows": """
        input x : real[2]
        input f : features
        input count : int
        output y : real in [0, 9]
        factor e: (y - x[0] * count) ** 2
    """,
    "features": """
        domain Label = auto
        size T
        input x[T] : features
        output y[T] : Label
        sparse param W[x, Label]
        factor f for t in T: dot(x[t], W[:, y[t]])
        loss nll()
    """,
    "spelling": """
        domain Char = {a, b}
        size T
        input e[T] : real[Char]
        output text : sequence[Char]
        lattice G for t in T + 1 from 0 to T:
          arc t - 1 for c in Char emits c: e[t - 1, c]
        text = labels(G)
    """,
    "pixels": "size H, W\ninput a[H, W] : real\ninput b[H, W] : real[3]\noutput y[H, W] : 4\nfactor f: 0",
}
CHAIN = """
size T
input e[T] : real[2]
output y[T] : 2
latent h : 2
param b[2]
factor f for t in T: e[t, y[t]] + b[y[t]] * h
cost ones for t in T: y[t] != truth.y[t]
"""
UAI = b"MARKOV\n3\n2 3 1\n3\n1 0\n2 0 1\n2 1 2\n2\n0.5 1e-400\n6\n1 2 0 4 5 6\n3\n1 1 2\n"
BIF = b"""network n { property "a"; } /* note */
variable A { type discrete [2] {yes, "<5"}; }
variable B { type discrete [2] {x, y}; }
probability (A) { table 0.25, 0.75; }
probability (B | A) { (yes) 0.1, 0.9; default 0.5, 0.5; }
"""


@dataclass(frozen=True)
class Target:
    use: Callable[[bytes, Path], None]
    seeds: Callable[[], list[bytes]]
    is_text: bool = True

    def run(self, content, folder):
        """Whether the content was accepted. Any other warning than ours is a fault, as any other error is."""
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", ebmdsl.EbmWarning)
            try:
                self.use(content, folder)
            except ebmdsl.EbmError as error:
                assert str(error)
                return False
        return True


@functools.cache
def _model(name):
    return ebmdsl.compile(source=SOURCES.get(name, name), backend="numpy", threads=1)


def _saved(path, content):
    path.write_bytes(content)
    return path


def _is_small(dataset):
    """A file may state any size, and a large one is no fault."""
    return all(size.max(initial=0) < 100 for size in dataset.sizes.values())


def _data(name, *cases):
    """Each case is a model, the options of reading, and a seed. The first byte picks one."""

    def use(content, folder):
        model_name, options, _ = cases[content[0] % len(cases) if content else 0]
        model, path = _model(model_name), _saved(folder / name, content[1:])
        whole = model.read(path, **options)
        assert sum(len(piece.pack()) for piece in pieces_of(model, path, Reading(**options), size=20)) == len(whole)
        if model.engine.program.schema.is_open:
            if model_name == "features":
                ebmdsl.compile(source=SOURCES[model_name], backend="numpy").fit(whole, epochs=0)
        elif _is_small(whole):
            next(pieces_of(model, path, Reading(**options))).with_answers(model.predict(whole, clamp=True))

    def seeds():
        return [bytes([n]) + (seed.encode() if isinstance(seed, str) else seed) for n, (*_, seed) in enumerate(cases)]

    return use, seeds


def _npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _npz(method, members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content, method)
    return buffer.getvalue()


MIXED = {"x": [[1.5, 2], [3, 4]], "link": [1, 0], "kind": "a", "y": [0, 2], "N": 2}
MEMBERS = {name: _npy([value] if name in ("kind", "N") else value) for name, value in MIXED.items()}
MEMBERS["lengths"] = _npy([2])


def _member(content, folder):
    """One array of a sound archive, since a change to the archive itself mostly breaks a checksum."""
    name = list(MEMBERS)[content[0] % len(MEMBERS) if content else 0]
    model = _model("mixed")
    if _is_small(data := model.read(_saved(folder / "d.npz", _npz(zipfile.ZIP_STORED, MEMBERS | {name: content[1:]})))):
        model.predict(data)


def _image(content, folder):
    for field in _model("pixels").engine.program.schema.fields:
        read_image(_saved(folder / "i.png", content), field, range(4) if field.role == "output" else None)


def _images():
    found, greys = [], Image.fromarray(np.arange(0, 240, 40, np.uint8).reshape(2, 3))
    for format, mode in zip(
        ("PNG", "PNG", "JPEG", "BMP", "PPM", "TIFF", "TIFF", "GIF", "WEBP"),
        ("I;16", "P", "RGB", "L", "L", "F", "RGBA", "P", "RGB"),
        strict=True,
    ):
        greys.convert(mode).save(buffer := io.BytesIO(), format)
        found.append(buffer.getvalue())
    return found


def _try_out(model):
    schema = model.engine.program.schema
    sample = synthetic_sample(schema, 3, model.engine.vocabulary) if not schema.is_open else None
    if sample is not None:
        model.predict([sample])
        if model.engine.program.loss:
            with contextlib.suppress(ebmdsl.ImpossibleError):  # made-up labels may be forbidden
                model.loss_and_grad([sample])


def _source(content, folder):
    model = ebmdsl.compile(_saved(folder / "m.ebm", content), backend="numpy", threads=1)
    schema = model.engine.program.schema
    extents = [extent for own in (*schema.fields, *schema.parameters) for extent in own.shape]
    extents += [field.values for field in schema.fields] + [len(domain.values or ()) for domain in schema.domains]
    if all(extent < 40 for extent in extents if isinstance(extent, int)) and not schema.continuous:
        _try_out(model)


def _sources():
    paths = [*sorted(ROOT.glob("models/*.ebm")), *sorted(ROOT.glob("tests/cases/*/*.ebm"))]
    texts = [re.sub(rb" *#.*", b"", path.read_bytes()).strip() for path in paths]
    return [text for text in texts if len(text) < 600 and not re.search(rb"^const \w+$", text, re.MULTILINE)]


def _loss(content, folder):
    _model(CHAIN).loss_and_grad([{"e": [[0, 1], [2, 0]], "y": [0, 1]}], content.decode(errors="replace"))


LOSSES = [
    b"hinge(m=2) + 0.5 * nll(beta=2)",
    b"max(0, 1 + min(E over truth) - min(E over wrong)) ** 2",
    b"softmin(E over truth, beta=2) - softmin(E - 2 * hamming - ones over all)",
    b"log(1 + exp(right - offending)) if right > 0 else abs(right) * sum(e[t, 0] for t in T) / T",
]


def _constant(content, folder):
    name = ("c.txt", "c.csv", "c.json", "c.npy")[content[0] % 4 if content else 0]
    source = "const c\noutput y : 2\nfactor f: y * sum(c)"
    value = read_constant(_saved(folder / name, content[1:]))
    ebmdsl.compile(source=source, backend="numpy", consts={"c": value}).predict([{}])


def _lookup_table(content, folder):
    choice = content[0] if content else 0
    kind, name = ("text", "int", "real", "real[2]")[choice % 4], ("t.txt", "t.csv", "t.json")[choice // 4 % 3]
    value = "len(t[w])" if kind == "text" else "sum(t[w])"
    source = f"const t[text] : {kind}\ninput w : text\noutput y : 2\nfactor f: y * {value}"
    model = ebmdsl.compile(source=source, backend="numpy", consts={"t": _saved(folder / name, content[1:])})
    model.predict([{"w": "a"}])


def _set(content, folder):
    path = _saved(folder / ("s.txt", "s.csv")[content[0] % 2 if content else 0], content[1:])
    source = "const s\ninput w : text\noutput y : 2\nfactor f: y * (w in s)"
    ebmdsl.compile(source=source, backend="numpy", consts={"s": path}).predict([{"w": "a"}])


def _openfst(content, folder):
    kind = ("acceptor(given)", "transducer(given)", "acceptor(given, numbered=1)", "lexicon(given)")
    source = 'const given = [""]\n' + re.sub("(?m)^ {8}", "", SOURCES["spelling"])
    source = source.replace("labels(G)", f"labels(compose(G, {kind[content[0] % 4 if content else 0]}))")
    given = read_constant(_saved(folder / "g.txt", content[1:]))
    ebmdsl.compile(source=source, backend="numpy", consts={"given": given}).predict([{"e": [[0, 1], [1, 0]]}])


def _network(name):
    def use(content, folder):
        network = ebmdsl.load_network(_saved(folder / name, content), "numpy")
        if sum(map(len, network.variables.values())) < 100:
            network.solve("MAR")

    return use


def _evidence(content, folder):
    network, path = ebmdsl.load_network(_saved(folder / "n.uai", UAI), "numpy"), _saved(folder / "e.txt", content)
    with contextlib.suppress(ebmdsl.EbmError):
        network.solve("MMAP", query=path)
    network.solve("PR", path)


def _trained(content, folder):
    """On the C back end, which trusts what the file is checked for."""
    model = ebmdsl.load(_saved(folder / "m.safetensors", content), "c", threads=1)
    str(model.inspect())
    model.predict(STORED_SAMPLES)
    model.loss_and_grad(STORED_SAMPLES)
    model.save(folder / "again.safetensors")


@functools.cache
def _stored_source():
    return TrainedFile.parse(STORED.read_bytes(), "").source.text


def _trained_parts(content, folder):
    """A sound safetensors file, made from a description in JSON."""
    try:
        metadata, settings, text, arrays = json.loads(content)
        tensors = {key: np.array(values, dtype) for key, (dtype, values) in arrays.items()}
        tensors["text"] = np.frombuffer(json.dumps(text).encode(), np.uint8)
        content = safetensors.numpy.save(
            tensors, metadata | {"settings": json.dumps(settings), "source": _stored_source()}
        )
    except Exception as error:  # a fault of the description's, which no file can have
        raise ebmdsl.UsageError(repr(error)) from None
    _trained(content, folder)


def _described():
    with safetensors.safe_open(STORED, "np") as file:
        metadata = {key: value for key, value in file.metadata().items() if key not in ("source", "settings")}
    tensors = safetensors.numpy.load_file(STORED)
    text, record = json.loads(tensors.pop("text").tobytes()), {"epoch": 1, "objective": 0.5, "valid": {"loss": 1}}
    settings = {"loss": "nll()", "training": {"options": {"seed": 0}, "history": [record | {"optimizer": "sgd"}]}}
    arrays = {key: [value.dtype.name, value.round().tolist()] for key, value in sorted(tensors.items())}
    return [json.dumps([dict(sorted(metadata.items())), settings, text, arrays]).encode()]


TOKENS = "-DOCSTART- 0 O\n\nAda 2 B\nné -1 ?\n\n# 0 O\n"
WORDS = "# a\n1-2\tb\t_\t_\t_\t_\t_\t_\t_\t_\n1\tAda\t_\tB\t_\t_\t2\t_\t_\t_\n2\tb\t_\t_\t_\t_\t0\t_\t_\t_\n\n"
TARGETS = {
    "source": Target(_source, _sources),
    "loss": Target(_loss, lambda: LOSSES),
    "jsonl": Target(
        *_data(
            "d.jsonl",
            ("mixed", {}, f"{json.dumps(MIXED)}\n\n{json.dumps(MIXED | {'y': None, 'z': [None, 1]})}"),
            ("features", {}, '{"x": [["a", ["b", 2]], {"c": 0.5}], "y": ["A", 1]}'),
            ("rows", {}, '{"x": [1, 2], "f": ["a"], "count": 3, "y": 1.5}'),
            ("spelling", {}, '{"e": [[1, 2], [3, 4]], "text": "ab"}\n{"e": [[1, 2]], "text": ["b"]}'),
        )
    ),
    "conll": Target(
        *_data(
            "d.conll",
            ("tokens", {}, TOKENS),
            ("tokens", {"delimiter": "tab", "decimal": ",", "encoding": "cp1252"}, TOKENS.replace(" ", "\t")),
            ("tokens", {}, TOKENS.encode("utf-16")),
            ("tokens", {}, gzip.compress(TOKENS.encode(), mtime=0)),
        )
    ),
    "conllu": Target(*_data("d.conllu", ("tokens", {}, WORDS * 2))),
    "table": Target(
        *_data(
            "d.csv",
            ("tokens", {}, 'Title\nForm,head,upos\n"a,""b",1,B\n\n\'=c,2,\n'),
            ("mixed", {"group": "id"}, "id;x0;x1;link;kind;N\n1;1,5;1.234,5;1;a;2\n;3;4;0;;\n2;5;6;0;a;0\n"),
            ("mixed", {}, "x\tlink\tkind\ty\tz\n[[1, 2]]\t[0]\ta\t[None]\t[1, 0]\n"),
            ("rows", {"bind": {"x": "a..b"}, "columns": "a,b,f,count,y"}, '1,2,u v,3,NA\n1,2,"{""u"": 2}",TRUE,4\n'),
            ("spelling", {}, "e_1,e_2,text\n1,2,ab\n3,4,\n\n1,2,['b']\n"),
        )
    ),
    "crfsuite": Target(*_data("d.txt", ("features", {}, "A\tw=a\\:b\tlen:2.5\nB\tx y\n\n?\tw:2\n"))),
    "npz": Target(*_data("d.npz", *(("mixed", {}, _npz(method, MEMBERS)) for method in (0, 8))), is_text=False),
    "npy": Target(_member, lambda: [bytes([n]) + member for n, member in enumerate(MEMBERS.values())], is_text=False),
    "image": Target(_image, _images, is_text=False),
    "constant": Target(
        _constant, lambda: [b"\x001 2.5 -3\n", b"\x01a;b\n1,5;-2\n", b"\x02[1, 2.5]", b"\x03" + _npy([1.5])]
    ),
    "lookups": Target(
        _lookup_table,
        lambda: [b"\x0001\ta\t3\n", b"\x032 2\na 1 2\nb c 3 4\n", b"\x06word;x\na;1,5\n", b'\x09{"a": 1}'],
    ),
    "set": Target(_set, lambda: [b"\x00a\nb c\n", b'\x01sep=;\nname;\n"a;b";\n;\n7;\n']),
    "openfst": Target(
        _openfst,
        lambda: [
            b"\x000 1 a 0.5\n1 0 b\n0",
            b"\x010 1 a <eps> 1\n1 0 b a\n0 2",
            b"\x020 0 1\n0 0 2\n0",
            b"\x03ab\nb a",
        ],
    ),
    "uai": Target(_network("n.uai"), lambda: [UAI]),
    "bif": Target(_network("n.bif"), lambda: [BIF]),
    "evidence": Target(_evidence, lambda: [b"1 1 2", b"1\n2 0 0 2 0"]),
    "trained": Target(_trained, lambda: [STORED.read_bytes()], is_text=False),
    "trained_parts": Target(_trained_parts, _described),
}
