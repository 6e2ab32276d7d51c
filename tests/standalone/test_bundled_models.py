"""Every bundled model either gives Python's answers as standalone C, or is refused with the reason."""

import warnings

import pytest

import ebmdsl
from tests.support.paths import ROOT
from tests.support.platforms import ARM_LINUX, WEBASSEMBLY, ZIG
from tests.support.standalone import bundled, check

# Runs a WASI program under node, with access to its own folder.
WASI = """
const [path] = process.argv.slice(1), folder = require("path").dirname(path);
const wasi = new (require("wasi").WASI)({ version: "preview1", preopens: { [folder]: folder }, returnOnExit: true });
WebAssembly.instantiate(require("fs").readFileSync(path), wasi.getImportObject())
  .then(({ instance }) => process.exit(wasi.start(instance)));
"""
PLATFORMS = {
    "clang": (["clang", "-O2"], []),
    "arm": ([*ZIG, "-target", ARM_LINUX, "-O1", "-s"], ["qemu-aarch64"]),
    "webassembly": ([*ZIG, "-target", WEBASSEMBLY, "-O1", "-s", "-msimd128"], ["node", "-e", WASI]),
}
REFUSED = {
    "is real": "circle density_2d face_pose kalman kernel_regression least_squares regressor restoration two_nets",
    "is no chain": "boltzmann denoise horses parity_code potts stereo sudoku tree_tagger",
    "is a (tree|matching)": "matching parser",
    "the data decides the states": "reader",
}
REASONS = {name: reason for reason, names in REFUSED.items() for name in names.split()}
SERVED = """binary chunk cky crfsuite ctc digits faces figure19 g2p gaussian_hmm global_alignment grammar hmm hybrid
label_bias letters local_alignment multiclass next_word ocr ocr_net rna rnnt scores semi_markov siamese spoken_word
vowels warp"""


def test_the_served_ones_link_into_one_program_that_gives_pythons_answers(tmp_path):
    assert all(check(list(map(bundled, SERVED.split())), tmp_path))


@pytest.mark.platforms
@pytest.mark.parametrize("platform", PLATFORMS)
def test_they_do_so_on_other_platforms(platform, tmp_path):
    assert all(check(list(map(bundled, SERVED.split())), tmp_path, *PLATFORMS[platform]))


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("models/*.ebm")} - {*SERVED.split()}))
def test_any_other_is_refused_with_the_reason(name, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = ebmdsl.compile(ROOT / f"models/{name}.ebm", "numpy")
    with pytest.raises(ebmdsl.PlanError, match=f"cannot be written as standalone C, because .*{REASONS.get(name, '')}"):
        model.write_c(tmp_path / "library")
    assert not any(tmp_path.iterdir())
