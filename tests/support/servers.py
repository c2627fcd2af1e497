"""Servers on loopback: in a thread, or in processes of their own."""

import contextlib
import json
import re
import subprocess
import sys
import threading
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from specjax.serving.access import Address
from specjax.serving.server import Server, Settings

KEYS = "first-key", "second-key"
CHAT = [{"role": "user", "content": "Hi"}]


class Connection:
    def __init__(self, url, key=None):
        self.url = url
        self.port = int(url.rpartition(":")[2])
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def close(self):
        self.http.close()
        self.openai.close()

    def post(self, **body):
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.http.post(route, content=json.dumps(body))

    def events(self, **body):
        lines = self.post(stream=True, **body).text.split("\n\n")
        assert lines[-2:] == ["data: [DONE]", ""]
        return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        named = (sample for sample in samples if sample.name == f"vllm:{name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} is {self.metric(name)}"
            time.sleep(0.01)


@contextlib.contextmanager
def serving(engine, keys=(), max_queue=64, warms_up=False):
    """Yields a connection, which has the server and its thread."""
    listener = Address.resolve("127.0.0.1", 0, has_keys=False).bind()
    server = Server(engine, Settings("tiny", keys, max_queue, {"temperature": 1.0}), listener)
    if warms_up:
        server.warm_up()
    listener.listen()
    connection = Connection(f"http://127.0.0.1:{listener.getsockname()[1]}", *keys[:1])
    connection.server = server
    connection.thread = threading.Thread(target=server.run, daemon=True)
    connection.thread.start()
    try:
        yield connection
    finally:
        connection.close()
        server.stop()
        connection.thread.join(60)
    assert not connection.thread.is_alive()


def start_server(log, *flags, program="specjax", **settings):
    command = [sys.executable, "-m", program, "serve", "--port", "0", *map(str, flags)]
    with log.open("w") as file:
        return subprocess.Popen(command, stderr=file, **settings)


def wait_for_line(log, pattern, process):
    deadline = time.monotonic() + 200
    while not (found := re.search(pattern, log.read_text())):
        assert process.poll() is None, log.read_text()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found
