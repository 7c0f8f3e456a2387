import pytest

from patchmill.ingest.base.allocation import cgroup_headroom

STAT = "anon 300\nfile 650\nshmem 200\n"
OLD_STAT = "rss 1\nshmem 1\ntotal_rss 300\ntotal_cache 650\ntotal_shmem 200\n"


@pytest.mark.parametrize(
    ("controller", "files", "headroom"),
    [
        ("", {"stat": STAT, "max": "1000", "high": "max"}, 500),
        ("", {"stat": STAT, "max": "1000", "high": "800"}, 300),
        ("", {"stat": STAT, "max": "max", "high": "800"}, 300),
        ("", {"stat": STAT, "max": "max", "high": "400"}, 0),
        ("memory", {"stat": OLD_STAT, "limit_in_bytes": "1000"}, 500),
    ],
)
def test_shared_memory_and_the_throttle_count_against_a_job(tmp_path, controller, files, headroom):
    (tmp_path / "cgroup").write_text(f"0:{controller}:/job\n")
    (group := tmp_path / controller / "job").mkdir(parents=True)
    for name, text in files.items():
        (group / f"memory.{name}").write_text(text)
    assert min(cgroup_headroom(tmp_path / "cgroup", tmp_path)) == headroom
