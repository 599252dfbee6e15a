"""What the GPUs of one log have in common is said once."""

from powersig.corpus.records import merge_warnings
from tests.node_logs import steady_gpus, write_log


def rows_of(done, kind):
    return [line for line in done.out.splitlines() if line.startswith(kind)]


def test_like_findings_share_a_row(run, tmp_path):
    done = run("verify", write_log(tmp_path / "node.csv", steady_gpus(3, 200)), "--declared", "inference")
    (row,) = rows_of(done, "no-reference")
    assert "0 to 2" in row


def test_overlapping_groups_in_lockstep_share_a_row(run, data):
    done = run("verify", data / "site-trials/logs/58-accumulation.csv.gz", "--declared", "inference", "--jobs", 1)
    (row,) = rows_of(done, "lockstep")
    assert "more" in row


def test_uneven_spacing_is_said_once_although_each_gpu_has_its_own_stamps(run, data, tmp_path):
    log = data / "site-trials/logs/67-mixtral-8x7b-1hz.csv.gz"
    given = ("--declared", "inference", "--jobs", 1)
    for arguments in (("inspect", log), ("verify", log, *given), ("enroll", log, *given, "--out", tmp_path / "r.json")):
        assert run(*arguments).err.count("unevenly") == 1


def test_merging_loses_no_warning_of_one_device():
    said = {"GPU 0": ["gap of 1 s", "gap of 2 s"], "GPU 1": ["gap of 1 s"], "GPU 2": ["gap of 1 s", "flat"]}
    assert list(merge_warnings(said)) == ["gap of 1 s", "GPU 0: gap of 2 s", "GPU 2: flat"]
