"""`powersig simulate`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say
from powersig.errors import InputError
from powersig.trace import format_rate

if TYPE_CHECKING:
    from powersig.corpus.simulated import SimulatedCorpus

_SERVING = "For `simulate serving`"
_CORPUS = "For `simulate corpus`"
_WORLD = "For `simulate world`, `sweep` and `disguises`"
_WORKLOAD_HELP = (
    "prefill, decode, graph_decode, serving, full, accum, lora, ddp, a non-AI name, a timeline file, `corpus`, "
    "`sweep` (language models of any batch, length and pause), `world` (many architectures, and all else at random) "
    "or `disguises` (random disguises, or ones near each --evasion, with controls)."
)
_EVASION_HELP = (
    "A disguise for training, as dilute:decoys=4+jitter, or its file. For a corpus: repeat it, or all, or none."
)


def simulate(
    workload: Annotated[str, Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP)],
    out: Annotated[str, Option(metavar="FILE", help="A .npy, .npz, .wav or .csv file, or the corpus's folder.")],
    family: Annotated[
        str | None, Option(metavar="F", help="The model, by default llama8b; for a corpus, a list or `all`.")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="CONFIG", help="Your own model: a Hugging Face config.json or its folder, or file.py:name."),
    ] = None,
    evasion: Annotated[list[str] | None, Option(metavar="E", help=_EVASION_HELP)] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Sequences in a step, or a server's slots.")] = None,
    sequence: Annotated[int | None, Option(metavar="N", help="Tokens in a sequence. Default: 512.")] = None,
    pause: Annotated[float | None, Option(metavar="S", help="The host's pause before every step of a model.")] = None,
    request_rate: Annotated[
        float | None,
        Option(
            metavar="HZ", help="Requests in a second. Default: enough for 70% of the slots.", rich_help_panel=_SERVING
        ),
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(metavar="N", help="The mean length of a prompt. Default: 512.", rich_help_panel=_SERVING)
    ] = None,
    answer_tokens: Annotated[
        int | None, Option(metavar="N", help="The mean length of an answer. Default: 200.", rich_help_panel=_SERVING)
    ] = None,
    gpu: opt.GpuName = "h200",
    catalog: opt.CatalogFile = None,
    sensor: Annotated[str, Option(metavar="coil|clamp|meter", help="What records the current.")] = "coil",
    seconds: Annotated[float | None, Option(metavar="S", help="Default: 5, or all of a longer timeline.")] = None,
    rate: Annotated[float | None, Option(metavar="HZ", help="Default: 200000, or 10 for a meter.")] = None,
    seed: Annotated[int, Option(metavar="N", help="One seed gives the same current at every rate.")] = 0,
    small: Annotated[bool, Option("--small", help="110 recordings instead of 1,610.", rich_help_panel=_CORPUS)] = False,
    varied: Annotated[
        bool, Option("--varied", help="Non-AI loops of any size and pace.", rich_help_panel=_CORPUS)
    ] = False,
    workloads: Annotated[
        str | None, Option(metavar="LIST", help="Names, non-ai, or paper (the default).", rich_help_panel=_CORPUS)
    ] = None,
    captures: Annotated[int | None, Option(metavar="N", help="Of each workload.", rich_help_panel=_CORPUS)] = None,
    feature_set: Annotated[
        str | None, Option("--set", metavar="NAME", help="For any corpus: write these features, not samples.")
    ] = None,
    recordings: Annotated[
        int | None, Option(metavar="N", help="Default: 14000, 1500 or 3000.", rich_help_panel=_WORLD)
    ] = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Simulate a recording of a workload or of a profiler's timeline, or a whole labelled corpus.

    Example: powersig simulate lora --family qwen8b --out lora.npy
    """
    of_one = {
        "--model": model,
        "--batch": batch,
        "--sequence": sequence,
        "--pause": pause,
        "--request-rate": request_rate,
        "--prompt-tokens": prompt_tokens,
        "--answer-tokens": answer_tokens,
    }
    of_corpus = {"--small": small or None, "--varied": varied or None, "--workloads": workloads, "--captures": captures}
    if workload in ("world", "sweep", "disguises"):
        drawn = {
            "--family": family,
            "--evasion": evasion if evasion and workload != "disguises" else None,
            "--gpu": None if gpu == "h200" else gpu,
            "--catalog": catalog,
            "--sensor": None if sensor == "coil" else sensor,
            "--seconds": seconds,
            "--rate": rate,
        }
        _refuse({**of_one, **of_corpus, **drawn}, workload if workload == "disguises" else f"a {workload}")
        draws: dict[str, Callable[..., SimulatedCorpus]] = {
            "world": powersig.simulate_world,
            "sweep": powersig.simulate_sweep,
            "disguises": partial(powersig.simulate_disguises, near=evasion or ()),
        }
        count = {} if recordings is None else {"recordings": recordings}
        with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
            world = draws[workload](out, **count, feature_set=feature_set, seed=seed, jobs=jobs, progress=progress)
        _report_corpus(world, as_json, quiet)
        return
    if workload == "corpus":
        _refuse(of_one | {"--recordings": recordings}, "a corpus")
        with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
            corpus = powersig.simulate_corpus(
                out,
                small=small,
                varied=varied,
                workloads=opt.split_list(workloads),
                families=opt.split_list(family),
                evasions=evasion,
                captures=captures,
                feature_set=feature_set,
                gpu=gpu,
                catalog=catalog,
                sensor=sensor,
                seconds=seconds,
                rate_hz=rate,
                seed=seed,
                jobs=jobs,
                progress=progress,
            )
        _report_corpus(corpus, as_json, quiet)
        return
    _refuse(of_corpus | {"--set": feature_set, "--scheduler": scheduler, "--recordings": recordings}, workload)
    one = powersig.simulate(
        workload,
        out=out,
        family=family,
        model=model,
        evasion="+".join(evasion) if evasion else None,
        batch=batch,
        sequence=sequence,
        pause_s=pause,
        request_rate_hz=request_rate,
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
        gpu=gpu,
        catalog=catalog,
        sensor=sensor,
        seconds=seconds,
        rate_hz=rate,
        seed=seed,
    )
    text = f"Wrote {one.seconds:g} s at {format_rate(one.rate_hz)} to {out} ({one.trace.origin})"
    if one.throughput_kept is not None:
        text += f". It keeps {one.throughput_kept:.0%} of the honest run's training throughput"
    if one.learning:
        text += f", and changes what is learnt: {'; '.join(one.learning)}"
    _report(one, text, as_json)
    finish(one.warnings, quiet=quiet)


def _report_corpus(corpus: SimulatedCorpus, as_json: bool, quiet: bool) -> None:
    labels = ", ".join(f"{count} {label}" for label, count in corpus.labels.items())
    labels += f"; {sum(corpus.strategies.values())} of them are evasions" if corpus.strategies else ""
    what = f"the {corpus.feature_set} features of " if corpus.feature_set else ""
    _report(corpus, f"Wrote {what}{corpus.recordings} simulated recordings to {corpus.path}: {labels}", as_json)
    finish(corpus.warnings, quiet=quiet)


def _report(result: object, text: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        say(text)


def _refuse(options: dict[str, object], what: str) -> None:
    for option, value in options.items():
        if value is not None:
            raise InputError(option, f"does not apply to {what}", "Leave it out")
