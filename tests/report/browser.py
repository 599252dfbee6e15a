"""Headless Chromium, driven through the DevTools protocol on a pipe. It opens local files only."""

import base64
import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--remote-debugging-pipe"),
)
PATIENCE_S = 120


@contextmanager
def chromium(profile):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the pages are tested in Chromium, which is not on PATH")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    on_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]  # it talks on descriptors 3 and 4
    command = [*on_pipes, program, *FLAGS, *as_root, f"--user-data-dir={profile}", "about:blank"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    """`events` holds what the browser has reported since the page was opened."""

    def __init__(self, process):
        self._process, self._left, self._session, self._calls, self.events = process, b"", {}, 0, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **parameters):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._next()).get("id") != self._calls:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _next(self):
        watchdog = threading.Timer(PATIENCE_S, self._process.kill)
        watchdog.start()
        try:
            while b"\0" not in self._left:
                self._left += (chunk := self._process.stdout.read1())
                assert chunk, "Chromium has ended"
        finally:
            watchdog.cancel()
        message, _, self._left = self._left.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def heard(self, method):
        return [each["params"] for each in self.events if each.get("method") == method]

    def open(self, path, width=1280, height=720, media="screen"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", media=media)
        self._load("Page.navigate", url=path.as_uri())

    def click(self, selector):
        self._load("Runtime.evaluate", expression=f"document.querySelector({selector!r}).click()")

    def _load(self, method, **parameters):
        self.events.clear()
        self.call(method, **parameters)
        while not self.heard("Page.loadEventFired"):
            self._next()

    def each(self, selector, expression):
        """The value of a JavaScript expression in `e`, for every element that matches."""
        script = f"[...document.querySelectorAll({selector!r})].map(e => {expression})"
        found = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in found, found
        return found["result"]["value"]

    def text(self, selector):
        return " ".join(" ".join(self.each(selector, "e.innerText")).split())

    def boxes(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    def overflows(self):
        return self.each("html", "e.scrollWidth > e.clientWidth")[0]

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def pdf(self):
        return base64.b64decode(self.call("Page.printToPDF", paperWidth=8.27, paperHeight=11.69)["data"])
