"""A Kubernetes API server and its etcd, on loopback. It has no nodes, so it checks and keeps objects but runs none."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def running(command: list[str], log: Path, env: dict[str, str] | None = None) -> Iterator[subprocess.Popen]:
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


class Kubernetes:
    def __init__(self, folder: Path) -> None:
        # Nothing of the user's own may lead helm or kubectl to another cluster.
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def attempt(self, *command: str, text: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, input=text, env=self.env, capture_output=True, text=True, timeout=60)

    def run(self, *command: str, text: str = "") -> str:
        """A warning, as of an unknown field, fails too."""
        result = self.attempt(*command, text=text)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def create(self, manifest: dict) -> None:
        self.run("kubectl", "create", "--filename=-", text=json.dumps(manifest))


@contextlib.contextmanager
def start(folder: Path) -> Iterator[Kubernetes]:
    etcd_port, peer_port, api_port = free_ports(3)
    etcd_url = f"http://127.0.0.1:{etcd_port}"
    peer_url = f"http://127.0.0.1:{peer_port}"
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    signing_key = folder / "signing.key"
    subprocess.run(["openssl", "genrsa", "-out", signing_key, "2048"], check=True, capture_output=True)
    write_kubeconfig(folder, api_port, token)

    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
        "--unsafe-no-fsync",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api_port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://localhost",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
        # No controller runs here to give each namespace its account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    kubernetes = Kubernetes(folder)
    log = folder / "api-server.log"
    with running(etcd, folder / "etcd.log", kubernetes.env), running(api_server, log, kubernetes.env) as server:
        deadline = time.monotonic() + 120
        while kubernetes.attempt("kubectl", "get", "--raw=/readyz").returncode != 0:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        yield kubernetes


def write_kubeconfig(folder: Path, port: int, token: str) -> None:
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path = folder / "kubeconfig"
    path.touch(mode=0o600)
    path.write_text(json.dumps(config))
