"""Logs of a node as its tools print them: each GPU has its own stamp, polls jitter, and rows go missing."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

START = datetime(2026, 3, 17, 23, 59, 55, tzinfo=UTC)
UUID = "GPU-{back}f3a9c1e-77d2-4b0a-9c55-0e1d2a3b4c5d"
LABELS = 'gpu="{gpu}",UUID="' + UUID + '",device="nvidia{gpu}",modelName="NVIDIA H100 80GB HBM3",Hostname="n1"'
SERIES = "DCGM_FI_DEV_POWER_USAGE{{" + LABELS + "}}"
QUOTED = '"' + SERIES.replace('"', '""') + '"'
DMON = "# gpu    pwr  gtemp  mtemp     sm\n# Idx      W      C      C      %"
DCGM = "#Entity   GRACT        POWER        TOTEC\nID                      W            mJ"

# A header, and the row of one GPU.
ROWS = {
    "nvidia-smi": (
        "timestamp, index, name, utilization.gpu [%], memory.used [MiB], power.draw [W], power.limit [W]",
        "{smi}, {gpu}, NVIDIA H100 80GB HBM3, {n} %, 7{n} MiB, {w:.2f} W, 700.00 W",
    ),
    "nvidia-smi, bare": ("", "{smi}, {gpu}, {w:.2f} W, {n} %"),
    "nvidia-smi, UUID too": ("uuid, index, timestamp, power.draw.instant [W]", UUID + ", {gpu}, {smi}, {w:.2f}"),
    "dmon": (DMON, "    {gpu}    {w:.0f}     35      -      {n}"),
    "dmon, stamped by ts": (
        "".join(f"2026-03-17 23:59:55.000 {line}\n" for line in DMON.split("\n"))[:-1],
        "{iso}     {gpu}    {w:.0f}     35      -      {n}",
    ),
    "dcgmi": (DCGM, "GPU {gpu}     0.{n}          {w:.3f}      123456{n}"),
    "dcgmi, stamped by ts": (
        "".join(f"1773791995.000 {line}\n" for line in DCGM.split("\n"))[:-1],
        "{unix:.3f} GPU {gpu}     0.{n}          {w:.3f}      123456{n}",
    ),
    "DCGM by a script": ("timestamp_us,entity_id,sm_active,power_usage", "{us},{gpu},0.{n},{w}"),
    "DCGM fields": (
        "ts,gpu_id,field,value",
        "{us},{gpu},DCGM_FI_DEV_GPU_TEMP,5{n}\n{us},{gpu},DCGM_FI_DEV_POWER_USAGE,{w}",
    ),
    "NVML by a script": (
        "timestamp_utc,timestamp_epoch,gpu_utilization_pct,mem_used_mb,power_draw_w,gpu_name,gpu_uuid,gpu_index,run_id",
        "{at:%Y-%m-%dT%H:%M:%S.%f+00:00},{unix:.6f},{n},7{n},{w},NVIDIA H100," + UUID + ",{gpu},a1b2",
    ),
    "milliwatts": ("time,device_index,power_mW", "{unix:.3f},{gpu},{w:.0f}000"),
    "ranks": ("time,local_rank,power", "{unix:.3f},{gpu},{w}"),
    "GPU #": ("Time;GPU #;Power (W)", "{iso};{gpu};{w}"),
    "gpu_no": ("Time,gpu_no,watts", "{iso},{gpu},{w}"),
    "accelerator": ("Time,accelerator_id,watts", "{iso},{gpu},{w}"),
    "cuda": ("time,device,power_w", "{unix:.3f},cuda:{gpu},{w}"),
    "amd-smi": ("timestamp,gpu,power_usage,hotspot_temperature,gfx", "{unix:.3f},{gpu},{w:.0f},4{n},{n}"),
    "xpu-smi": ("Timestamp, DeviceId, GPU Utilization (%), GPU Power (W)", "{at:%H:%M:%S.%f}, {gpu}, {n}.00, {w:.2f}"),
    "rocm-smi": ("", "GPU[{gpu}]\t\t: Current Socket Graphics Package Power (W): {w}"),
    "rocm-smi after date": ("", "{iso}\n=== Power ===\nGPU[{gpu}]\t\t: Average Graphics Package Power (W): {w}"),
    "amd-smi monitor": ("GPU  POWER  GPU_TEMP  GFX_CLOCK", "  {gpu}  {w:.0f} W     4{n} °C    132 MHz"),
    "rocm-smi, concise": (
        "GPU  Temp   AvgPwr  SCLK    MCLK     Fan  Perf  PwrCap  VRAM%  GPU%",
        "{gpu}    35.0c  {w}W   800Mhz  1600Mhz  0%   auto  300.0W    0%   {n}%",
    ),
    "a word and a colon": ("", "GPU {gpu}: {w} W"),
    "a sentence": ("", "{iso} GPU{gpu} power: {w} W"),
    "names before values": ("", "Time,{iso},GPU,{gpu},Watts,{w}"),
    "any name": ("time,slot_x,power", "{unix:.3f},{gpu},{w}"),
    "Prometheus, scraped": ("# TYPE DCGM_FI_DEV_POWER_USAGE gauge", SERIES + " {w} {ms}"),
    "Prometheus, with no time": ("# TYPE DCGM_FI_DEV_POWER_USAGE gauge", SERIES + " {w}"),
    "promtool": ("", '{{__name__="DCGM_FI_DEV_POWER_USAGE", gpu="{gpu}", job="dcgm"}} {w} {ms}'),
    "Grafana, series to rows": ('"Time","Metric","Value"', "{iso}," + QUOTED + ",{w} W"),
    "Grafana, labels to fields": (
        "Time,__name__,Hostname,UUID,device,gpu,modelName,Value",
        "{ms},DCGM_FI_DEV_POWER_USAGE,n1," + UUID + ",nvidia{gpu},{gpu},NVIDIA H100,{w}",
    ),
    "InfluxDB": (
        ",result,table,_time,_value,_field,_measurement,host,index",
        ",_result,{gpu},{at:%Y-%m-%dT%H:%M:%S.%fZ},{w},power_draw,nvidia_smi,n1,{gpu}",
    ),
}

# The name and cell of the time, and those of one GPU.
COLUMNS = {
    "a script": (
        ("timestamp,cpu_power_W", "{iso},9{n}"),
        (
            "gpu{gpu}_utilization_percent,gpu{gpu}_power_W,gpu{gpu}_Power_TDP_percent,gpu{gpu}_temp_C",
            "{n},{w},{n},4{n}",
        ),
    ),
    "no gaps in names": (("Time", "{unix:.3f}"), ("GPU{gpu}Temp,GPU{gpu}Power", "4{n},{w}")),
    "numbers last": (("t", "{unix:.3f}"), ("power_gpu_{gpu},util_gpu_{gpu}", "{w},{n}")),
    "Grafana": (('"Time"', "{iso}"), (QUOTED, "{w} W")),
    "Grafana, no metric": (('"Time"', "{ms}"), ('"{{gpu=""{gpu}"", instance=""n1:9400""}}"', "{w}")),
    "Grafana, a legend": (("Time", "{iso}"), ("temp gpu={gpu},power gpu={gpu}", "4{n},{w}")),
    "W&B": (
        ("_runtime,_timestamp", "{elapsed},{unix:.3f}"),
        (
            "system.gpu.{gpu}.powerPercent,system.gpu.{gpu}.enforcedPowerLimitWatts,system.gpu.{gpu}.powerWatts",
            "{n},700,{w}",
        ),
    ),
    "W&B, a process too": (
        ("_timestamp", "{unix:.3f}"),
        ("system/gpu.process.{gpu}.powerWatts,system/gpu.{gpu}.powerWatts", "{w},{w}"),
    ),
    "W&B, with a writer": (
        ("_timestamp", "{unix:.3f}"),
        ("system.gpu.{gpu}.temp/l:n1,system.gpu.{gpu}.powerWatts/l:n1", "4{n},{w}"),
    ),
    "a time for each": (("row", "{n}"), ("time_gpu{gpu},power_gpu{gpu}", "{unix:.3f},{w}")),
}


@dataclass
class Node:
    """`watts` and `times_s` have a row for each poll and a column for each GPU."""

    watts: np.ndarray
    times_s: np.ndarray
    is_kept: np.ndarray

    def fill(self, pattern, poll=0, gpu=0):
        at = START + timedelta(seconds=self.times_s[poll, gpu])
        unix, iso = at.timestamp(), f"{at:%Y-%m-%d %H:%M:%S.%f}"[:-3]
        stamps = {"at": at, "iso": iso, "smi": iso.replace("-", "/"), "unix": unix, "elapsed": self.times_s[poll, gpu]}
        counts = {"ms": round(unix * 1e3), "us": round(unix * 1e6), "n": (7 * poll + gpu) % 10}
        return pattern.format(gpu=gpu, back=9 - gpu, w=self.watts[poll, gpu], **stamps, **counts)

    def in_rows(self, header, row):
        lines = [self.fill(row, *place) for place in np.argwhere(self.is_kept).tolist()]
        return "".join(f"{line}\n" for line in [header] * bool(header) + lines)

    def in_columns(self, time, each):
        def line(side, poll):
            cells = [self.fill(each[side], poll, gpu) for gpu in range(self.watts.shape[1])]
            return ",".join([self.fill(time[side], poll), *cells]) + "\n"

        return line(0, 0) + "".join(line(1, poll) for poll in range(len(self.watts)))


def make_node(*, gpus=8, polls=40, step_s=0.1, lost=0.0):
    rng = np.random.default_rng(0)
    times_s = np.cumsum(step_s * rng.uniform(0.9, 1.1, polls))[:, None] + rng.uniform(0, 0.004, (polls, gpus))
    watts = rng.integers(0, 40, (polls, gpus)) + rng.choice([90.0, 350.0, 620.0], gpus)
    return Node(watts, times_s.round(3), rng.random((polls, gpus)) >= lost)
