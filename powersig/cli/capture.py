"""`record`, `workload`, `campaign` and `profile`."""

from __future__ import annotations

from collections.abc import Sequence

import powersig
from powersig.cli.commands import CommandLine, command
from powersig.cli.output import print_table, say
from powersig.trace import format_rate

_TAGS = ("label", "family", "workload", "kind", "strategy")


@command(
    powersig.record,
    without=["start_s", "end_s", "dtype", "timezone"],
    panels={"The manifest's row": (*_TAGS, "warmup_s", "manifest")},
)
def record(
    line: CommandLine,
    command: Sequence[str] = (),
    *,
    label: str = "",
    family: str = "",
    workload: str = "",
    kind: str = "",
    strategy: str = "",
) -> None:
    """With --label and --family it joins a manifest. A command goes after --.

    Example: powersig record nvml --out corpus/run1.psrec --label training --family mine -- python train.py

    Parameters
    ----------
    label : {training, inference, non-ai}
        What the work is.
    family : str
        The model or the kernel.
    workload : str
        What captures have in common.
    kind : str
        As decode, full or lora.
    strategy : str
        The evasion, if it is one.
    rate_hz : float
        Default: 10 MS/s for a scope, 10 S/s for nvml.
    """
    result = line.run(powersig.record, tags={name: line[name] for name in _TAGS})
    row = f", and added it to {result.manifest}" if result.manifest else ""
    say(f"Wrote {result.seconds:.1f} s at {format_rate(result.rate_hz)} to {line['out']} ({result.evidence}){row}")
    if result.node:
        say(f"That is the first of {len(result.devices)} devices. Give `verify` all of them as {result.node}")


@command(powersig.run_workload)
def workload(line: CommandLine) -> None:
    """Example: powersig workload lora --hf-model Qwen/Qwen3-4B --from-config --evasion lora_dilute"""
    run = line.call(powersig.run_workload)
    stand_in = (
        ["the timeline holds the CPU's operators, as no GPU ran"] if line["timeline"] and run.device == "cpu" else []
    )
    line.conclude(run, [*(f"not run: {each}" for each in run.not_run), *stand_in])
    what = " ".join(filter(None, (run.model, run.workload, run.evasion)))
    if line["dry_run"] and (need := run.memory):
        say(f"{what} has {need.parameters:,} parameters, and needs about {need.peak_gb:.3g} GB (estimated)")
        parts = ("weights", "gradients", "optimizer", "activations")
        print_table(["for", "GB"], ([part, f"{getattr(need, f'{part}_gb'):.1f}"] for part in parts), right=(1,))
    elif line["dry_run"]:
        say(f"{what} has no model, and needs only a few GB")
    else:
        say(f"Ran {what} on {run.device}: {run.turns} turns in {run.seconds:.1f} s (measured)")
        if run.tokens_per_s and run.median_turn_s:
            say(f"{run.tokens_per_s:,.0f} useful tokens per second; the median turn takes {run.median_turn_s:.4g} s")
        if run.first_loss is not None:
            say(f"The loss went from {run.first_loss:.3f} to {run.last_loss:.3f}")
    if run.learning:
        say(f"It changes what is learnt: {'; '.join(run.learning)}")


@command(powersig.run_campaign)
def campaign(line: CommandLine) -> None:
    """Example: powersig campaign campaign.toml --out corpus"""
    result = line.run(powersig.run_campaign)
    done = result.done_before + result.recorded
    say(f"Recorded {result.recorded} captures. {result.manifest} has {done} of {result.planned}.")


@command(powersig.profile_gpu)
def profile(line: CommandLine) -> None:
    """Example: powersig profile --out profiles"""
    result = line.call(powersig.profile_gpu)
    rehearsal = ["this is a rehearsal: the CPU's operators stand in for kernels, and there is no power"]
    line.conclude(result, [*result.warnings, *rehearsal * (result.device == "cpu")], result.errors)
    done, where = result.done_before + result.recorded, f" on {result.device}" if result.device else ""
    say(f"Recorded {result.recorded} runs{where}. {line['out']} has {done} of {result.planned}.")
    if result.failed:
        say(f"{result.failed} failed. failed.csv and logs/ there say why; delete failed.csv to try them again.")
    if result.left:
        say(f"Run this again for the other {result.left}.")
    if done:
        say(f"To score them: powersig simulator timelines {line['out']}")
    if result.serving and result.training:
        say(f"To enrol: powersig enroll {result.serving} --training {result.training} --declared inference --out FILE")
