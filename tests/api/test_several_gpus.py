"""No command answers for the first GPU of a file as if that were all of it."""

import numpy as np
import pytest

import powersig
from powersig import InputError, ReadOptions
from powersig.corpus.extraction import extract_sources
from powersig.corpus.sources import open_sources
from powersig.features.registry import get_feature_set
from tests.audits import RATE_HZ, samples
from tests.node_logs import readings, write_log


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "n.csv", [readings(100, 120, 1), readings(500, 120, 2)])


def extracted(source, all_devices=True, **options):
    sources = open_sources(source, ReadOptions(**options))
    return extract_sources(sources, get_feature_set("meter"), needed=(), all_devices=all_devices)


def test_phases_needs_a_channel(tmp_path):
    np.savez(
        path := tmp_path / "two.npz", gpu0_current=samples("prefill", 4), gpu1_current=samples("full", 4), fs=RATE_HZ
    )
    with pytest.raises(InputError, match=r"GPU 0, GPU 1.*--channel"):
        powersig.find_phases(path)
    assert powersig.find_phases(path, options=ReadOptions(channel="GPU 1")).step


def test_the_transformer_takes_one_gpu_at_a_time(log):
    extractor = powersig.FeatureExtractor("meter")
    with pytest.raises(InputError, match="open_traces"):
        extractor.transform([log])
    assert len(extractor.transform(powersig.open_traces(log))) == 2


def test_naming_a_column_chooses_no_gpu(log):
    assert [each.device for each in extracted(log, channel="power.draw").recordings] == ["GPU 0", "GPU 1"]


@pytest.mark.parametrize("all_devices", [False, True])
def test_a_manifest_has_to_say_which_gpu_its_label_is_of(log, all_devices):
    (manifest := log.with_name("manifest.csv")).write_text("path,label\nn.csv,training\n")
    assert "`channel`" in str(extracted(manifest, all_devices).errors)
    (second,) = extracted(log, channel="GPU 1").recordings
    for column in ("channel", "device"):
        manifest.write_text(f"path,label,{column}\nn.csv,training,GPU 1\n")
        assert [each.windows for each in extracted(manifest, all_devices).recordings] == [second.windows]


def test_a_study_of_rates_needs_a_channel(log):
    (manifest := log.with_name("manifest.csv")).write_text("path,label,family\nn.csv,training,a\n")
    with pytest.raises(InputError, match="`channel`"):
        powersig.evaluate_rates(manifest, rates_hz=[1])
