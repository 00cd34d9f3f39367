"""`kvfabric store`, as a process."""

import json
import os
import re
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

PROGRAM = os.environ.get("KVFABRIC", str(Path(__file__).parents[3] / "target/release/kvfabric"))


class StoreProcess:
    def __init__(self, process):
        self.process = process
        ready = json.loads(process.stdout.readline())
        self.address, self.metrics = ready["address"], ready["metrics"]

    def metric(self, name):
        page = urllib.request.urlopen(f"http://{self.metrics}/metrics").read().decode()
        return int(re.search(rf"^kvfabric_store_{name} (\d+)$", page, re.MULTILINE)[1])


@contextmanager
def running_store(*flags, listen="127.0.0.1:0"):
    if not Path(PROGRAM).exists() and not os.environ.get("CI"):
        pytest.skip(f"there is no {PROGRAM}; build it, or name it in KVFABRIC")
    command = [PROGRAM, "store", "--json", "--listen", listen, "--metrics", "127.0.0.1:0"]
    command += [] if "--memory" in flags else ["--memory", "256MiB"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as process:
        try:
            yield StoreProcess(process)
        finally:
            process.kill()
