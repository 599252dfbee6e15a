"""Tell from a GPU's power draw whether it is training, serving or doing other work.

The names here are the public API (docs/python.md). Each is imported on first use, so `import powersig` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from powersig.audit.reference.contents import Reference as Reference
    from powersig.audit.reference.contents import load_reference as load_reference
    from powersig.audit.reference.contents import save_reference as save_reference
    from powersig.capture import open_source as open_source
    from powersig.corpus.transformer import FeatureExtractor as FeatureExtractor
    from powersig.detection.model import Model as Model
    from powersig.detection.model_file import load_model as load_model
    from powersig.detection.model_file import save_model as save_model
    from powersig.dsp.front_end import FrontEnd as FrontEnd
    from powersig.dsp.front_end import Window as Window
    from powersig.errors import InputError as InputError
    from powersig.errors import PowersigError as PowersigError
    from powersig.features.feature_set import Column as Column
    from powersig.features.feature_set import FeatureSet as FeatureSet
    from powersig.formats import open_trace as open_trace
    from powersig.formats import open_traces as open_traces
    from powersig.parallel import cluster as cluster
    from powersig.simulation.evasions.interface import Evasion as Evasion
    from powersig.simulation.evasions.interface import Parameter as Parameter
    from powersig.simulation.evasions.interface import Stage as Stage
    from powersig.simulation.evasions.interface import Tasks as Tasks
    from powersig.simulation.jobs.steps import StepPlan as StepPlan
    from powersig.simulation.kernels import Kernels as Kernels
    from powersig.simulation.kernels import Kind as Kind
    from powersig.simulation.kernels import Phase as Phase
    from powersig.simulation.tracing.models import trace_config as trace_config
    from powersig.simulation.tracing.models import trace_model as trace_model
    from powersig.trace import Note as Note
    from powersig.trace import ReadOptions as ReadOptions
    from powersig.trace import Trace as Trace
    from powersig.trace import trace_from_array as trace_from_array
    from powersig.workflows.attack import attack as attack
    from powersig.workflows.benchmark import benchmark as benchmark
    from powersig.workflows.campaign import run_campaign as run_campaign
    from powersig.workflows.check import check as check
    from powersig.workflows.classify import classify as classify
    from powersig.workflows.convert import convert as convert
    from powersig.workflows.enroll import enroll as enroll
    from powersig.workflows.evaluate import evaluate as evaluate
    from powersig.workflows.features import extract_features as extract_features
    from powersig.workflows.fetch import fetch as fetch
    from powersig.workflows.fleet import fleet as fleet
    from powersig.workflows.harden import harden as harden
    from powersig.workflows.inspect import inspect as inspect
    from powersig.workflows.keygen import keygen as keygen
    from powersig.workflows.monitor import monitor as monitor
    from powersig.workflows.phases import find_phases as find_phases
    from powersig.workflows.profile import profile_gpu as profile_gpu
    from powersig.workflows.rates import evaluate_rates as evaluate_rates
    from powersig.workflows.record import record as record
    from powersig.workflows.redteam import red_team as red_team
    from powersig.workflows.report_log import report_log as report_log
    from powersig.workflows.reproduce import reproduce as reproduce
    from powersig.workflows.simulate import simulate as simulate
    from powersig.workflows.simulate_corpus import simulate_corpus as simulate_corpus
    from powersig.workflows.simulate_corpus import simulate_disguises as simulate_disguises
    from powersig.workflows.simulate_corpus import simulate_sweep as simulate_sweep
    from powersig.workflows.simulate_corpus import simulate_world as simulate_world
    from powersig.workflows.simulator import check_simulator as check_simulator
    from powersig.workflows.simulator import check_timelines as check_timelines
    from powersig.workflows.simulator import fit_simulator as fit_simulator
    from powersig.workflows.train import train as train
    from powersig.workflows.verify import verify as verify
    from powersig.workflows.workload import run_workload as run_workload

_HOMES = {
    "Column": "features.feature_set",
    "Evasion": "simulation.evasions.interface",
    "FeatureExtractor": "corpus.transformer",
    "FeatureSet": "features.feature_set",
    "FrontEnd": "dsp.front_end",
    "InputError": "errors",
    "Kernels": "simulation.kernels",
    "Kind": "simulation.kernels",
    "Model": "detection.model",
    "Note": "trace",
    "Parameter": "simulation.evasions.interface",
    "Phase": "simulation.kernels",
    "PowersigError": "errors",
    "ReadOptions": "trace",
    "Reference": "audit.reference.contents",
    "Stage": "simulation.evasions.interface",
    "StepPlan": "simulation.jobs.steps",
    "Tasks": "simulation.evasions.interface",
    "Trace": "trace",
    "Window": "dsp.front_end",
    "attack": "workflows.attack",
    "benchmark": "workflows.benchmark",
    "check": "workflows.check",
    "check_simulator": "workflows.simulator",
    "check_timelines": "workflows.simulator",
    "classify": "workflows.classify",
    "cluster": "parallel",
    "convert": "workflows.convert",
    "enroll": "workflows.enroll",
    "evaluate": "workflows.evaluate",
    "evaluate_rates": "workflows.rates",
    "extract_features": "workflows.features",
    "fetch": "workflows.fetch",
    "find_phases": "workflows.phases",
    "fit_simulator": "workflows.simulator",
    "fleet": "workflows.fleet",
    "harden": "workflows.harden",
    "inspect": "workflows.inspect",
    "keygen": "workflows.keygen",
    "load_model": "detection.model_file",
    "load_reference": "audit.reference.contents",
    "monitor": "workflows.monitor",
    "open_source": "capture",
    "open_trace": "formats",
    "open_traces": "formats",
    "profile_gpu": "workflows.profile",
    "record": "workflows.record",
    "red_team": "workflows.redteam",
    "report_log": "workflows.report_log",
    "reproduce": "workflows.reproduce",
    "run_campaign": "workflows.campaign",
    "run_workload": "workflows.workload",
    "save_model": "detection.model_file",
    "save_reference": "audit.reference.contents",
    "simulate": "workflows.simulate",
    "simulate_corpus": "workflows.simulate_corpus",
    "simulate_disguises": "workflows.simulate_corpus",
    "simulate_sweep": "workflows.simulate_corpus",
    "simulate_world": "workflows.simulate_corpus",
    "trace_config": "simulation.tracing.models",
    "trace_from_array": "trace",
    "trace_model": "simulation.tracing.models",
    "train": "workflows.train",
    "verify": "workflows.verify",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'powersig' has no attribute {name!r}")
        return getattr(import_module(f"powersig.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
