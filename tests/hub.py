"""A stand-in for the Hugging Face Hub on the loopback interface, which answers as the client's source expects."""

import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

PAGE = 5


class FakeHub(ThreadingHTTPServer):
    """`faults` maps (method, part of a path) to what goes wrong with the next requests: a status, `cut` or `flip`.

    Large files are on Xet storage, whose own service is on this server too and refuses every request.
    """

    def __init__(self, files, revision):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.revision, self.faults, self.requests = files, revision, {}, Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def downloads(self):
        return sum(
            count for (method, path), count in self.requests.items() if method == "GET" and path.endswith(".npy")
        )


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | ({"lfs": lfs, "xetHash": lfs["oid"]} if path.endswith(".npy") else {})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, url = self.server, urlparse(self.path)
        hub.requests[self.command, url.path] += 1
        queues = [each for (method, part), each in hub.faults.items() if method == self.command and part in self.path]
        fault = next((each.pop(0) for each in queues if each), None)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        if "/xet-read-token/" in url.path:
            access = {"casUrl": f"{hub.url}/cas", "accessToken": "made-up", "exp": 2**32}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self.answer(200, dict(zip(names, access.values(), strict=True)), json.dumps(access).encode())
        if url.path.startswith("/cas/"):
            return self.answer(403, {})
        if f"/tree/{hub.revision}" in url.path:
            first = int(parse_qs(url.query).get("cursor", [0])[0])
            page = [_entry(*item) for item in sorted(hub.files.items())[first : first + PAGE]]
            more = {"Link": f'<{hub.url}{url.path}?cursor={first + PAGE}>; rel="next"'}
            page.append({"type": "directory", "path": "a", "oid": "0", "size": 0})
            return self.answer(200, more if first + PAGE < len(hub.files) else {}, json.dumps(page).encode())
        content = hub.files.get(unquote(url.path).partition(f"/resolve/{hub.revision}/")[2])
        if content is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"X-Repo-Commit": hub.revision, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if url.path.endswith(".npy"):
            headers["X-Xet-Hash"] = headers["ETag"].strip('"')
            headers["X-Xet-Refresh-Route"] = f"{hub.url}/api/datasets/a/b/xet-read-token/{hub.revision}"
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        body = content[start:-1] + bytes([content[-1] ^ (fault == "flip")])
        return self.answer(206 if start else 200, headers, body, is_cut=fault == "cut")

    def answer(self, status, headers, body=b"", *, is_cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)
