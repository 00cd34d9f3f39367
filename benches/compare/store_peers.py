"""The other projects' stores: the configurations to try, and a handle on one that runs."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import store_lmcache
import store_mooncake
from measure import Shape, Times
from store_client import Config

LOG = Path("target/compare/store.log")
PATIENCE_SECONDS = 180
THREADS = min(8, len(os.sched_getaffinity(0)))

CONFIGS: dict[str, list[Config]] = {
    "Mooncake Store, same host": [
        store_mooncake.Config(shared=True),
        store_mooncake.Config(shared=True, threads=THREADS),
    ],
    "LMCache, same host": [
        store_lmcache.Config("lmcache_driven", chunk_tokens=2048),
        store_lmcache.Config("engine_driven", shared_pool=True),
        store_lmcache.Config("engine_driven", shared_pool=True, chunk_tokens=2048),
    ],
    "Mooncake Store, TCP": [
        store_mooncake.Config(shared=False, threads=THREADS, connections=16),
        store_mooncake.Config(shared=False, threads=THREADS, staged=True),
        store_mooncake.Config(shared=False, threads=THREADS, staged=True, connections=16),
    ],
    # Its gRPC transport and larger chunks were both slower.
    "LMCache, TCP": [store_lmcache.Config("engine_driven")],
}


class Peer:
    """A store and its client, which hold one request until `close`."""

    def __init__(self, config: Config, shape: Shape) -> None:
        self.config = config
        python = sys.executable
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        if isinstance(config, store_lmcache.Config):
            python = os.environ["LMCACHE_PYTHON"]
            environment["PYTHONPATH"] = os.environ["LMCACHE_FOLDER"]
        self.pipe, theirs = multiprocessing.Pipe()
        with closing(theirs), LOG.open("a") as log:
            print(f"\n{shape.name}: {config}", file=log, flush=True)
            self.process = subprocess.Popen(
                [python, Path(__file__).with_name("store_client.py"), str(theirs.fileno())],
                env=environment,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pipe.send(config)
        self.pipe.send(shape)

    def time(self, runs: int) -> Times:
        """Raises an error if the store fails, hangs or delivers a wrong byte."""
        try:
            self.pipe.send(runs)
            if not self.pipe.poll(PATIENCE_SECONDS):
                raise RuntimeError(f"{self.config} hangs; see {LOG}")
            return Times.of(self.pipe.recv())
        except (EOFError, ConnectionError):
            raise RuntimeError(f"{self.config} fails; see {LOG}") from None

    def close(self) -> None:
        # The servers are in the client's process group.
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.pipe.close()
