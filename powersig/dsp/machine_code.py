"""Turn LLVM's intermediate representation into a function that runs on this processor.

llvmlite is ready in a few hundredths of a second. numba would make the same code, but takes half a second to start.
"""

import threading
from functools import cache
from itertools import count
from typing import Any, NamedTuple

_COMPILING = threading.Lock()
_NUMBERS = count()


class Processor(NamedTuple):
    name: str
    features: Any


@cache
def processor() -> Processor | None:
    """What code is compiled for. None where none may be run, as under some security policies."""
    try:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
        return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features())
    except (ImportError, OSError, RuntimeError):
        return None


@cache
def _engine(name: str, features: str) -> Any:
    """It owns the code, which any thread may still be running, so it is never let go."""
    from llvmlite import binding as llvm

    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def address_of(name: str, source: str, host: Processor) -> int:
    """Compile a function. Its address holds for as long as the process lives."""
    from llvmlite import binding as llvm

    with _COMPILING:
        engine, module = _engine(host.name, host.features.flatten()), llvm.parse_assembly(source)
        module.get_function(name).name = name = f"{name}{next(_NUMBERS)}"
        engine.add_module(module)
        engine.finalize_object()
        return int(engine.get_function_address(name))
