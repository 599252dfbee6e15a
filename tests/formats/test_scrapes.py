"""dcgm-exporter's readings, as a loop or Prometheus saves them."""

import json
from datetime import timedelta

import numpy as np
import pytest

from powersig import ReadOptions, open_traces
from tests.node_logs import BEGAN

WATTS = np.random.default_rng(0).normal(300, 9, (40, 2)).round(2)


def scrape(row):
    return [
        line
        for metric, values in (("SM_CLOCK", (1980, 1980)), ("POWER_USAGE", row))
        for line in (
            f"# TYPE DCGM_FI_DEV_{metric} gauge",
            *(f'DCGM_FI_DEV_{metric}{{gpu="{n}",modelName="NVIDIA H200"}} {each}' for n, each in enumerate(values)),
        )
    ]


@pytest.mark.parametrize(
    ("above", "before"),
    [
        *[
            (each, "")
            for each in ("%a %b %d %H:%M:%S UTC %Y", "# %Y-%m-%dT%H:%M:%SZ", "=== %Y-%m-%d %H:%M:%S ===", "{}")
        ],
        *[("", each) for each in ("{} ", "%Y-%m-%dT%H:%M:%SZ ", "[%Y-%m-%d %H:%M:%S] ")],
    ],
)
def test_a_loop_stamps_its_scrapes(tmp_path, above, before):
    lines = []
    for step, row in enumerate(WATTS):
        moment = BEGAN + timedelta(seconds=30 * step)
        heading, prefix = (moment.strftime(each).format(int(moment.timestamp())) for each in (above, before))
        lines += [heading] * bool(heading) + [prefix + line for line in scrape(row)]
    (path := tmp_path / "loop.prom").write_text("\n".join(lines) + "\n")
    for trace, watts in zip(open_traces(path), WATTS.T, strict=True):
        assert trace.samples() == pytest.approx(watts) and trace.rate_hz == pytest.approx(1 / 30)
        assert trace.started.startswith("2026-03-01T08:00:00") and trace.hardware == ("NVIDIA H200",)


def test_one_date_above_all_scrapes_stamps_none(tmp_path):
    lines = ["# 2026-03-01T08:00:00Z", *(line for row in WATTS for line in scrape(row))]
    (path := tmp_path / "loop.prom").write_text("\n".join(lines) + "\n")
    assert open_traces(path, ReadOptions(rate_hz=1 / 30))[1].samples() == pytest.approx(WATTS[:, 1])


def test_an_answer_may_be_one_long_line(tmp_path):
    values = [[BEGAN.timestamp() + 30 * step, str(each)] for step, each in enumerate(WATTS[:, 0])]
    result = [{"metric": {"__name__": "DCGM_FI_DEV_POWER_USAGE", "gpu": "0"}, "values": values}]
    answer = {"status": "success", "data": {"resultType": "matrix", "result": result}, "stats": ["x" * 999] * 5000}
    (path := tmp_path / "answer.json").write_text(json.dumps(answer))
    assert open_traces(path)[0].samples() == pytest.approx(WATTS[:, 0])
