"""Small files in every binary format, written by other projects' libraries wherever one exists."""

import gzip
import struct

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
import soundfile
from nptdms import ChannelObject, TdmsWriter

from powersig import trace_from_array
from powersig.formats.binary.psrec import RecordingWriter
from powersig.trace import Block

RATE_HZ = 50_000
SAMPLES = np.round(np.sin(np.arange(300) * 0.3) * 100) / 128
TIMES_S = np.arange(300) / RATE_HZ


def _numpy(save, *args, **arrays):
    def make(path):
        with path.open("wb") as stream:
            save(stream, *args, **arrays)

    return make


def _mat(variables, **options):
    return lambda path: scipy.io.savemat(path, variables, appendmat=False, **options)


def _wav(subtype, form="WAV"):
    return lambda path: soundfile.write(path, np.column_stack([SAMPLES, -SAMPLES]), RATE_HZ, subtype, format=form)


def _hdf5(path):
    with h5py.File(path, "w") as file:
        file.attrs["sample_rate_hz"] = RATE_HZ
        file.create_dataset("run/current", data=SAMPLES, compression="gzip").attrs["units"] = "A"


def _keysight_hdf5(path):
    with h5py.File(path, "w") as file:
        group = file.create_group("Waveforms/Channel 1")
        group.attrs.update(XInc=1 / RATE_HZ, YInc=1 / 128, YOrg=-1.0, YUnits=np.bytes_("Volt"))
        group["Channel 1Data"] = ((SAMPLES + 1) * 128).astype(np.int16)


def _mat73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["Fs"], file["x"] = [[float(RATE_HZ)]], SAMPLES[None]
        file.create_dataset("note", data=np.full((400, 1), 65, np.uint16)).attrs["MATLAB_class"] = np.bytes_("char")
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def _tdms(path):
    with TdmsWriter(path) as writer:
        for part in np.split(SAMPLES, 3):
            writer.write_segment([ChannelObject("run", "ai0", part, {"wf_increment": 1 / RATE_HZ, "unit_string": "V"})])


def _lecroy(order):
    def make(path):
        descriptor = bytearray(b"WAVEDESC".ljust(346, b"\0"))
        struct.pack_into(f"{order}2H7I", descriptor, 32, 1, order == "<", 346, 0, 0, 0, 0, 0, 600)
        struct.pack_into(f"{order}I", descriptor, 116, 300)
        struct.pack_into(f"{order}2f", descriptor, 156, 1 / 128, 1)
        struct.pack_into(f"{order}f", descriptor, 176, 1 / RATE_HZ)
        descriptor[196], descriptor[244] = b"VS"
        path.write_bytes(b"#9000000946" + descriptor + ((SAMPLES + 1) * 128).astype(f"{order}i2").tobytes())

    return make


def _parquet(**columns):
    return lambda path: pq.write_table(pa.table(columns), path)


def _psrec(path):
    writer = RecordingWriter(path, trace_from_array(SAMPLES, rate_hz=RATE_HZ))
    for first in range(0, len(SAMPLES), 100):
        writer.append(Block(SAMPLES[first : first + 100], first / RATE_HZ))
    writer.close()


TEXT = "Time (s),CH1 (V)\n" + "".join(f"{t:.6f},{v:.7f}\n" for t, v in zip(TIMES_S, SAMPLES, strict=True))
STAMPS = np.datetime64("2024-01-01", "us") + np.arange(300) * 20

MAKERS = {
    "npy with time": _numpy(np.save, np.column_stack([TIMES_S, SAMPLES])),
    "npy in rows": _numpy(np.save, np.stack([TIMES_S, SAMPLES]).astype(">f8")),
    "npy of records": _numpy(np.save, np.rec.fromarrays([STAMPS, SAMPLES], names="time,current")),
    "npz": _numpy(np.savez, fs=RATE_HZ, unit="A", current=SAMPLES, other=np.array([{}], object)),
    "npz compressed": _numpy(np.savez_compressed, time_us=TIMES_S * 1e6, signal=SAMPLES.astype("f2")),
    "mat4": _mat({"Tinterval": 1 / RATE_HZ, "A": SAMPLES.astype("f4"), "B": -SAMPLES, "Version": "7"}, format="4"),
    "mat5": _mat({"t": TIMES_S, "current_ma": SAMPLES * 1000, "z": SAMPLES * 1j}),
    "mat7": _mat({"run": {"note": "x", "fs": RATE_HZ, "data": np.c_[SAMPLES, -SAMPLES]}}, do_compression=True),
    "mat7.3": _mat73,
    "hdf5": _hdf5,
    "hdf5 of counts": _keysight_hdf5,
    "wav 8": _wav("PCM_U8"),
    "wav 16": _wav("PCM_16"),
    "wav 24": _wav("PCM_24", "WAVEX"),
    "wav float": _wav("FLOAT"),
    "rf64": _wav("PCM_32", "RF64"),
    "parquet": _parquet(time_s=TIMES_S, current=SAMPLES),
    "parquet log": _parquet(timestamp=STAMPS.repeat(2), gpu=[0, 1] * 300, power=np.c_[SAMPLES, -SAMPLES].ravel()),
    "tdms": _tdms,
    "lecroy": _lecroy("<"),
    "lecroy big-endian": _lecroy(">"),
    "psrec": _psrec,
    "text": lambda path: path.write_text(TEXT),
    "text in UTF-16": lambda path: path.write_text(TEXT, "utf-16"),
    "text gzipped": lambda path: path.write_bytes(gzip.compress(TEXT.encode(), mtime=0)),
}
