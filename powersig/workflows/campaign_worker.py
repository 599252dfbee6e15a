"""The process that runs one capture's workload. It has the GPU and an interpreter to itself.

It takes the arguments of `run_workload` as a line of JSON. It answers with a line when it is warm, and with another
when it has ended, which it does when its input is closed: so it never outlives a campaign that is killed.
"""

import json
import math
import os
import signal
import sys
import threading

from powersig.errors import InputError
from powersig.workflows.workload import run_workload


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the campaign
    arguments, stop = json.loads(sys.stdin.readline()), threading.Event()
    # Whatever a library prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def answer(**values: object) -> None:
        answers.write(json.dumps(values) + "\n")

    def wait_for_the_end() -> None:
        os.read(0, 1)
        stop.set()

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    try:
        run = run_workload(**arguments, seconds=math.inf, on_warm=lambda: answer(warm=True), stop=stop)
        answer(tokens_per_s=run.tokens_per_s, turn_s=run.median_turn_s, device=run.device)
    except InputError as error:
        answer(error=error.args)


if __name__ == "__main__":
    main()
