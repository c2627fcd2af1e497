"""As much of the Hugging Face hub as a download needs, on the loopback interface."""

import contextlib
import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
ROUTES = (
    r"/api/models/(?P<repo>\w+/\w+)(/(?P<kind>revision|tree)/(?P<revision>\w+))?",
    r"/(?P<repo>\w+/\w+)/(?P<kind>resolve)/(?P<revision>\w+)/(?P<file>.+)",
)


class Hub(ThreadingHTTPServer):
    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.downloads = repos, []
        self.commit = COMMIT
        self.answering = threading.Event()  # while it is clear, requests hang
        self.answering.set()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, client_address):
        """A client that gave up waiting has closed its connection."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.answering.wait()
        path = self.path.partition("?")[0]
        found = next((m.groupdict() for route in ROUTES if (m := re.fullmatch(route, path))), {})
        folder = self.server.repos.get(found.get("repo"))
        if folder is None:
            return self.reply(404, error="RepoNotFound")
        if found["revision"] not in (None, "main", self.server.commit):
            return self.reply(404, error="RevisionNotFound")
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        if found["kind"] == "tree" and found["repo"].startswith("unlisted/"):
            return self.reply(404)
        if found["kind"] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(entries).encode())
        if found["kind"] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": found["repo"], "sha": self.server.commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if found["repo"].startswith("gated/"):
            return self.reply(403, error="GatedRepo")
        if found["file"] not in files:
            return self.reply(404, error="" if "mirrored/" in found["repo"] else "EntryNotFound")
        if part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, files[found["file"]][: int(part[1]) + 1])
        if self.command == "GET":
            self.server.downloads.append(found["file"])
        return self.reply(200, files[found["file"]])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        commit = self.server.commit
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": f'"{digest(body)}"'}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serve(repos):
    with Hub(repos) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.answering.set()
            hub.shutdown()
