"""Inputs, stores and processes for batch jobs."""

import io
import json
import subprocess
import sys
import threading
import time

from fsspec import AbstractFileSystem


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_output(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def varied_rows(count):
    kinds = [{}, {"temperature": 1.0}, {"temperature": 0.7, "n": 2}, {"logprobs": 1}]
    rows = [
        {"id": n, "prompt": f"Row {n}." * (1 + n % 7), "max_tokens": 3 + n * 7 % 30} | kinds[n % 4]
        for n in range(count)
    ]
    rows[3], rows[5] = {"turns": ["One", "Two", "Three"], "max_tokens": 9, "n": 2}, {"prompt": 1.5}
    return rows


def start_batch(*arguments, program="specjax", **settings):
    command = [sys.executable, "-m", program, "batch", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings)


def wait_for_growth(path, *processes):
    """Until the file is longer than it was, or a process has ended."""

    def size():
        return path.stat().st_size if path.exists() else 0

    before, deadline = size(), time.monotonic() + 200
    while size() <= before and all(process.poll() is None for process in processes):
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Killed(BaseException):
    pass


class Bucket(AbstractFileSystem):
    """Whole objects, with no append, rename, lock or folder.

    After `changes_left` changes, its user is dead: the last write is torn, and no later one lands.
    """

    protocol, cachable = "bucket", False
    objects, changes_left = {}, float("inf")

    def _change(self, path, data):
        beats = threading.current_thread() is not threading.main_thread()
        if Bucket.changes_left < 0:
            raise OSError if beats else Killed
        Bucket.changes_left -= not beats
        if data is None:
            del self.objects[path]
        else:
            assert "running" in path or ".parts/" not in path or path not in self.objects
            self.objects[path] = data if Bucket.changes_left >= 0 else data[: len(data) // 2]
        if Bucket.changes_left < 0:
            raise Killed

    def info(self, path, **_):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return {"name": path, "size": len(self.objects[path]), "type": "file"}

    def ls(self, path, detail=True, **_):
        names = [name for name in list(self.objects) if name.startswith(path.rstrip("/") + "/")]
        return list(map(self.info, names)) if detail else names

    def rm_file(self, path):
        self._change(self.info(path)["name"], None)

    def cat_file(self, path, **_):
        return self.objects[self.info(path)["name"]]

    def pipe_file(self, path, value, **_):
        self._change(path, value)

    def _open(self, path, mode, **_):
        if mode == "rb":
            return io.BytesIO(self.cat_file(path))
        assert mode == "wb"
        store = self

        class Upload(io.BytesIO):
            def __exit__(self, *_):
                store.pipe_file(path, self.getvalue())

        return Upload()
