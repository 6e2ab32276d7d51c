"""The default number of threads, under the quotas of made-up control groups."""

import os

import pytest

import ebmdsl
from ebmdsl.backends import cores


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/a:b", {"pod/cpu.max": "200000 50000", "pod/a:b/cpu.max": "900000 100000"}, 4),
        ("0::/pod/one", {"pod/other/cpu.max": "100000 100000"}, 16),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/host\n0::/", version_1(".", "200000"), 2),
        ("1:cpu:/job", version_1(".", "-1") | version_1("job", "500000"), 5),
        ("2:cpuset:/job\n1:cpu:/", version_1(".", "-1") | version_1("job", "500000"), 16),
    ],
)
def test_the_default_is_the_least_of_the_cores_and_the_quotas(memberships, files, expected, tmp_path, monkeypatch):
    for name, text in (files | ({"memberships": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    source = "output y : 2\nfactor f: y"
    assert ebmdsl.compile(source=source).engine.threads == expected
    assert ebmdsl.compile(source=source, threads=7).engine.threads == 7
