import json
import os
import re
import time
import urllib.error
import urllib.request

import pytest
from api_server import free_ports, running
from release import CHART, REQUIRED, ROOT, Release

SERVERS = ["prefill", "decode"]
COMPONENTS = [*SERVERS, "router"]


def test_the_chart_passes_lint(kubernetes):
    kubernetes.run("helm", "lint", "--strict", str(CHART), f"--values={ROOT}/deploy/example-values.yaml")


@pytest.mark.parametrize(("component", "level"), [("prefill", "baseline"), ("router", "restricted")])
def test_pods_meet_their_pod_security_level(kubernetes, plain, component, level):
    labels = {"pod-security.kubernetes.io/enforce": level}
    kubernetes.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": level, "labels": labels}})
    metadata = {"name": component, "namespace": level}
    kubernetes.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": plain.pod(component)["spec"]})


@pytest.mark.parametrize("component", COMPONENTS)
def test_each_service_and_budget_selects_only_its_own_pods(plain, component):
    assert plain.selected_by({"matchLabels": plain.spec("Service", component)["selector"]}) == {component}
    assert plain.selected_by(plain.spec("PodDisruptionBudget", component)["selector"]) == {component}


@pytest.mark.parametrize("component", SERVERS)
def test_routers_look_up_each_ready_server(plain, component):
    port = plain.flags(component)["--port"]
    assert plain.flags("router")[f"--vllm-{component}"] == f"dns+http://llm-{component}.plain.svc:{port}"
    assert plain.spec("Service", component)["clusterIP"] == "None"


def test_each_kind_of_server_adds_to_what_they_share(full):
    assert full.arguments("prefill")[-2:] == ["--max-model-len=32768", "--tensor-parallel-size=2"]
    assert full.container("decode")["resources"]["limits"] == {"nvidia.com/gpu": "4", "rdma/roce": "1"}
    assert full.container("decode")["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"]}
    assert json.loads(full.flags("prefill")["--kv-transfer-config"])["kv_role"] == "kv_producer"
    assert json.loads(full.flags("decode")["--kv-transfer-config"]) == {
        "kv_connector": "KvfabricConnector",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"rdma_traffic_class": 104},
    }


def test_one_kind_of_server_can_turn_off_what_they_share(kubernetes):
    values = {"servers": {"kvEvents": True}, "prefill": {"kvEvents": False, "replicas": 0, "gpuResource": ""}}
    release = Release(kubernetes, "off", values)
    assert "--kv-events-config" in release.flags("decode")
    assert "--kv-events-config" not in release.flags("prefill")
    assert release.spec("Deployment", "prefill")["replicas"] == 0
    assert release.container("prefill")["resources"] == {}


@pytest.mark.parametrize("component", SERVERS)
def test_a_server_is_killed_only_after_it_has_left_and_drained(plain, component):
    program, leave = plain.container(component)["lifecycle"]["preStop"]["exec"]["command"]
    drain = int(plain.flags(component)["--shutdown-timeout"])
    assert program == "sleep" and int(leave) > 30 and drain > 0
    assert plain.pod(component)["spec"]["terminationGracePeriodSeconds"] > int(leave) + drain


def test_each_step_of_a_key_change_restarts_only_the_servers(kubernetes):
    release = Release(kubernetes, "keys", {})
    assert release.secret_entries("router") == {"KVFABRIC_API_KEY": "api-key", "VLLM_API_KEY": "server-api-key"}
    for key, other in [("key-1", "key-2"), ("key-2", "key-1"), ("key-2", None)]:
        before = {component: release.pod(component) for component in COMPONENTS}
        release.apply({"secret": {"key": key, "otherKey": other or ""}})
        assert [component for component in COMPONENTS if release.pod(component) != before[component]] == SERVERS
        for entries in map(release.secret_entries, SERVERS):
            assert entries["KVFABRIC_KEY"] == key
            assert entries.get("KVFABRIC_OTHER_KEY") == other


def test_values_stay_text(kubernetes):
    text = "a: \"b\" 'c' \\ $(KVFABRIC_KEY) $$ {{ .Release.Name }} # é\n- d"
    servers = {"args": [text, "8"], "connector": {"model": text}, "podAnnotations": {"note": text}}
    values = {"model": text, "servers": servers, "router": {"args": [text]}, "secret": {"key": "1"}}
    release = Release(kubernetes, "text", values)
    assert release.arguments("decode")[0] == text
    assert release.arguments("decode")[-2:] == [text, "8"]
    assert release.arguments("router")[-1] == text
    assert json.loads(release.flags("decode")["--kv-transfer-config"])["kv_connector_extra_config"] == {"model": text}
    assert release.pod("decode")["metadata"]["annotations"] == {"note": text}
    assert release.secret_entries("decode")["KVFABRIC_KEY"] == "1"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"model": ""}, "set `model`"),
        ({"image": ""}, "set `image`"),
        ({"model": "--help"}, "model"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"secret": {"key": ""}}, "key"),
        ({"rdma": {"enabled": True}}, "set rdma.resource"),
        ({"servers": {"connector": {"key": "0123456789abcdef"}}}, "put the key in the Secret"),
        ({"prefill": {"connector": {"tcp_port": 9000}}}, "the chart sets the connector's tcp_port"),
    ],
)
def test_a_bad_value_is_refused_by_name(kubernetes, values, named):
    result = kubernetes.attempt("helm", "template", str(CHART), "--values=-", text=json.dumps(REQUIRED | values))
    assert result.returncode != 0
    assert named in result.stderr


def test_a_router_without_servers_is_live_but_not_ready(full, tmp_path):
    """Runs the pod's own command, with its addresses moved to loopback."""
    container = full.container("router")
    names = ["http", "metrics", "servers"]
    ports = dict(zip(names, free_ports(3), strict=True))
    command = " ".join([*container["command"][1:], *full.arguments("router")]).replace("0.0.0.0", "127.0.0.1")
    command = re.sub(r"//\S+", f"//localhost:{ports['servers']}", command)
    for port in container["ports"]:
        command = command.replace(f"={port['containerPort']} ", f"={ports[port['name']]} ")
    keys = {name: "0123456789abcdef" for name in full.secret_entries("router")}

    def status(probe: str) -> int | None:
        get = container[probe]["httpGet"]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return direct.open(f"http://127.0.0.1:{ports[get['port']]}{get['path']}", timeout=10).status
        except urllib.error.HTTPError as error:
            return error.code
        except urllib.error.URLError:
            return None

    log = tmp_path / "router.log"
    with running([os.environ["KVFABRIC"], *command.split()], log, keys) as router:
        deadline = time.monotonic() + 30
        while status("livenessProbe") != 200:
            assert router.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        assert status("readinessProbe") == 503
