from collections.abc import Iterator

import api_server
import pytest
import yaml
from api_server import Kubernetes
from release import ROOT, Release


def operator_kind(kind: str) -> dict:
    """Lets the API server keep one of the Prometheus Operator's kinds, whatever its fields."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Kubernetes]:
    with api_server.start(tmp_path_factory.mktemp("kubernetes")) as kubernetes:
        kubernetes.create(operator_kind("PodMonitor"))
        kubernetes.create(operator_kind("PrometheusRule"))
        kubernetes.run("kubectl", "wait", "--for=condition=Established", "customresourcedefinitions", "--all")
        yield kubernetes


@pytest.fixture(scope="session")
def plain(kubernetes: Kubernetes) -> Release:
    return Release(kubernetes, "plain", {})


@pytest.fixture(scope="session")
def full(kubernetes: Kubernetes) -> Release:
    """The example's values, which turn on every option."""
    return Release(kubernetes, "full", yaml.safe_load((ROOT / "deploy/example-values.yaml").read_text()))
