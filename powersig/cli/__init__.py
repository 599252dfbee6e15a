"""Arguments in, text out. A command imports its workflow only when it runs, so `--help` loads no scientific library."""

import atexit
import gc
import os
import sys

EXIT_BAD_INPUT = 2
EXIT_INTERNAL_ERROR = 4
EXIT_CLOSED_PIPE = 141  # as a shell reports SIGPIPE


def main() -> None:
    """Run the command line. Bad input exits 2, and a bug exits 4 so that a crash is never read as a verdict."""
    # The work is spread over processes. Threads within one only spin on matrices this small.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and a model's arrays make many objects and no garbage. Searching them, also at exit, would be wasted time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from powersig.cli.commands import make_app
    from powersig.cli.output import print_error
    from powersig.errors import PowersigError

    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        make_app(*sys.argv[1:2])(prog_name="powersig")
    except PowersigError as error:
        print_error(error)
        sys.exit(EXIT_BAD_INPUT)
    except Exception as error:
        if os.environ.get("POWERSIG_DEBUG"):
            import traceback

            traceback.print_exc()
        print_error(f"internal error ({type(error).__name__}: {error}). Set POWERSIG_DEBUG=1 to see where.")
        sys.exit(EXIT_INTERNAL_ERROR)
