"""What a file system gives to direct asynchronous reads when no store is in the way."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple


class Config(NamedTuple):
    block_size: str
    depth: int


CONFIGS = [Config("128k", 64), Config("1m", 8), Config("1m", 64), Config("4m", 4), Config("4m", 32)]


def run(path: Path, config: Config, *flags: str) -> Any:
    command = [
        "fio",
        "--name=store",
        "--output-format=json",
        "--ioengine=libaio",
        "--direct=1",
        f"--filename={path.name}",
        f"--bs={config.block_size}",
        f"--iodepth={config.depth}",
        *flags,
    ]
    # With this, its buffers lie in huge pages.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    return json.loads(subprocess.check_output(command, cwd=path.parent, env=environment))["jobs"][0]


def write(path: Path, size: int) -> None:
    run(path, Config("1m", 16), "--rw=write", f"--size={size}", "--refill_buffers", "--end_fsync=1")


def read(path: Path, config: Config) -> float:
    """The rate of one pass over the file, in GB/s."""
    return float(run(path, config, "--rw=read")["read"]["bw_bytes"]) / 1e9
