import pytest

import ordjax as oj
from ordjax.backend import resources

VERSION_1 = "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/box\n", {"pod/cpu.max": "20000 100000", "pod/box/cpu.max": "400000 100000"}, 1),
        *(
            (
                VERSION_1,
                {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000"},
                cores,
            )
            for quota, cores in (("300000\n", 3), ("-1\n", None))
        ),
        (None, {}, None),
    ],
)
def test_the_quota_is_read(groups, files, cores, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.cpu_quota(tmp_path) == cores


def test_threads_keep_to_it_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(resources, "cpu_quota", lambda: 1)
    assert resources.threads() == 1
    with oj.using(threads=3):
        assert resources.threads() == 3
