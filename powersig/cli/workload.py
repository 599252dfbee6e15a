"""`powersig workload`."""

from typing import Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, say
from powersig.cli.signals import stop_on_signals


def workload(
    name: Annotated[str, Argument(metavar="WORKLOAD", help="prefill, decode, full, accum, lora, or a non-AI name.")],
    hf_model: Annotated[
        str | None, Option(metavar="NAME", help="On the Hugging Face Hub, a folder, a config.json, or tiny.")
    ] = None,
    from_config: Annotated[bool, Option("--from-config", help="Use random weights, and download none.")] = False,
    evasion: Annotated[str | None, Option(metavar="E", help="As dilute:decoys=4+jitter, or a recipe file.")] = None,
    batch: Annotated[int, Option(metavar="N", help="Sequences in a step.")] = 8,
    sequence: Annotated[int, Option(metavar="N", help="Tokens in a sequence.")] = 512,
    seconds: Annotated[float | None, Option(metavar="S", help="Default: 30, unless --turns is given.")] = None,
    turns: Annotated[int | None, Option(metavar="N", help="Steps, each with all that an evasion adds.")] = None,
    warmup: Annotated[float, Option(metavar="S", help="Run so long before anything is counted.")] = 0,
    device: Annotated[str | None, Option(metavar="NAME", help="Default: cuda.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Seed of the weights and the tokens.")] = 0,
    log: Annotated[str | None, Option(metavar="CSV", help="Write each turn's time, tokens and loss.")] = None,
    timeline: Annotated[str | None, Option(metavar="FILE", help="Save a profile that `simulate` reads.")] = None,
    optimizer: Annotated[
        str, Option(metavar="KIND", help="AdamW as foreach, fused or paged: 10, 8 or 4 bytes a parameter.")
    ] = "foreach",
    checkpoint: Annotated[bool, Option("--checkpoint", help="Compute activations again, and keep few.")] = False,
    memory_gb: Annotated[float | None, Option(metavar="GB", help="Check against this, not the free memory.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how much of a GPU's memory it needs.")] = False,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Really run a workload or an evasion in PyTorch, and measure its useful tokens per second.

    Example: powersig workload lora --hf-model Qwen/Qwen3-4B --from-config --evasion lora_dilute
    """
    with stop_on_signals() as stop:
        run = powersig.run_workload(
            name,
            hf_model=hf_model,
            from_config=from_config,
            evasion=evasion,
            batch=batch,
            sequence=sequence,
            seconds=seconds,
            turns=turns,
            warmup_s=warmup,
            device=device,
            seed=seed,
            log=log,
            timeline=timeline,
            stop=stop,
            optimizer=optimizer,
            checkpoint=checkpoint,
            memory_gb=memory_gb,
            dry_run=dry_run,
        )
    what = " ".join(filter(None, (run.model, run.workload, run.evasion)))
    if as_json:
        print_json(run)
    elif dry_run and (need := run.memory):
        say(f"{what} has {need.parameters:,} parameters, and needs about {need.peak_gb:.3g} GB (estimated)")
        parts = ("weights", "gradients", "optimizer", "activations")
        print_table(["for", "GB"], ([part, f"{getattr(need, f'{part}_gb'):.1f}"] for part in parts), right=(1,))
    elif dry_run:
        say(f"{what} has no model, and needs only a few GB")
    else:
        say(f"Ran {what} on {run.device}: {run.turns} turns in {run.seconds:.1f} s (measured)")
        if run.tokens_per_s and run.median_turn_s:
            say(f"{run.tokens_per_s:,.0f} useful tokens per second; the median turn takes {run.median_turn_s:.4g} s")
        if run.first_loss is not None:
            say(f"The loss went from {run.first_loss:.3f} to {run.last_loss:.3f}")
    if run.learning and not as_json:
        say(f"It changes what is learnt: {'; '.join(run.learning)}")
    stand_in = ["the timeline holds the CPU's operators, as no GPU ran"] if timeline and run.device == "cpu" else []
    finish([*(f"not run: {each}" for each in run.not_run), *stand_in], quiet=quiet)
