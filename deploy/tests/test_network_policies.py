import json

import pytest
from release import Release, selects

NAME = "kubernetes.io/metadata.name"


def open_ports(release: Release, to: str, labels: dict[str, str], namespace: str = "") -> set[str]:
    """The ports of a component that a pod may reach, by the rules of a NetworkPolicy."""
    namespace = namespace or release.namespace

    def admits(peer: dict) -> bool:
        namespaces = peer.get("namespaceSelector", {"matchLabels": {NAME: release.namespace}})
        return selects(namespaces, {NAME: namespace}) and selects(peer.get("podSelector", {}), labels)

    policy = release.spec("NetworkPolicy", to)
    assert release.selected_by(policy["podSelector"]) == {to}
    rules = [rule for rule in policy.get("ingress", []) if not rule.get("from") or any(map(admits, rule["from"]))]
    return {f"{port['protocol']} {port['port']}" for rule in rules for port in rule["ports"]}


def counted_from(protocol: str, first: str, count: int) -> set[str]:
    return {f"{protocol} {int(first) + number}" for number in range(count)}


@pytest.mark.parametrize(("caller", "to", "ranks"), [("decode", "prefill", 2), ("prefill", "decode", 4)])
def test_servers_reach_each_others_ranks_and_nothing_else(full, caller, to, ranks):
    variables = full.variables(to)
    sessions = counted_from("UDP", variables["KVFABRIC_PORT"], ranks)
    lanes = counted_from("TCP", variables["KVFABRIC_TCP_PORT"], ranks)
    assert open_ports(full, to, full.labels(caller)) == sessions | lanes


def test_routers_reach_the_api_and_each_engines_control_and_events(full):
    events = json.loads(full.flags("decode")["--kv-events-config"])["endpoint"].rpartition(":")[2]
    expected = counted_from("TCP", full.variables("decode")["KVFABRIC_CONTROL_PORT"], 4)
    expected |= counted_from("TCP", events, 4)
    assert open_ports(full, "decode", full.labels("router")) == expected | {"TCP 8000"}


def test_the_port_of_events_is_closed_without_them(plain):
    assert open_ports(plain, "decode", plain.labels("router")) == {"TCP 8000", "TCP 7900"}


def test_clients_reach_only_the_routers_api(plain, full):
    assert open_ports(plain, "router", {}) == {"TCP 8000"}
    assert open_ports(plain, "router", {}, "gateway") == set()
    assert open_ports(full, "router", {}, "gateway") == {"TCP 8000"}
    assert open_ports(plain, "decode", {}) == set()


def test_prometheus_reaches_only_the_ports_with_metrics(plain):
    assert open_ports(plain, "router", {}, "monitoring") == {"TCP 9100"}
    assert open_ports(plain, "prefill", {}, "monitoring") == {"TCP 8000"}


@pytest.mark.parametrize("component", ["decode", "router"])
def test_pods_of_another_release_reach_no_server(plain, component):
    assert open_ports(plain, "prefill", plain.labels(component) | {"app.kubernetes.io/instance": "other"}) == set()
    assert open_ports(plain, "prefill", plain.labels(component), "other") == set()


def test_an_empty_list_admits_nobody(kubernetes):
    release = Release(kubernetes, "closed", {"networkPolicy": {"clients": [], "scrapers": []}})
    assert open_ports(release, "router", {}) == set()
    assert open_ports(release, "decode", {}, "monitoring") == set()
