"""A release of the chart, as the API server keeps it."""

import json
import re
from pathlib import Path

from api_server import Kubernetes

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"
REQUIRED = {"image": "example.com/kvfabric:1", "model": "org/model"}
KINDS = "deployments,services,networkpolicies,poddisruptionbudgets,configmaps,podmonitors,prometheusrules"


class Release:
    """It is called llm, and has a namespace to itself."""

    def __init__(self, kubernetes: Kubernetes, namespace: str, values: dict) -> None:
        self.kubernetes = kubernetes
        self.namespace = namespace
        self.apply(values)

    def apply(self, values: dict) -> None:
        where = f"--namespace={self.namespace}"
        helm = ["helm", "upgrade", "--install", "llm", str(CHART), where, "--create-namespace", "--values=-"]
        self.kubernetes.run(*helm, text=json.dumps(REQUIRED | values))
        listed = json.loads(self.kubernetes.run("kubectl", "get", KINDS, where, "--output=json"))
        self.objects = {(each["kind"], each["metadata"]["name"]): each for each in listed["items"]}

    def spec(self, kind: str, name: str) -> dict:
        return self.objects[kind, f"llm-{name}"]["spec"]

    def pod(self, component: str) -> dict:
        return self.spec("Deployment", component)["template"]

    def labels(self, component: str) -> dict[str, str]:
        return self.pod(component)["metadata"]["labels"]

    def container(self, component: str) -> dict:
        return self.pod(component)["spec"]["containers"][0]

    def variables(self, component: str) -> dict[str, str | dict]:
        return {each["name"]: each.get("value") or each["valueFrom"] for each in self.container(component)["env"]}

    def secret_entries(self, component: str) -> dict[str, str]:
        sources = {name: value for name, value in self.variables(component).items() if isinstance(value, dict)}
        return {name: source["secretKeyRef"]["key"] for name, source in sources.items() if "secretKeyRef" in source}

    def arguments(self, component: str) -> list[str]:
        """As the program gets them: a kubelet turns $$ into $, and $(NAME) into a variable's value."""

        def expand(match: re.Match) -> str:
            return "$" if match[0] == "$$" else "a variable's value"

        return [re.sub(r"\$\$|\$\(\w+\)", expand, argument) for argument in self.container(component)["args"]]

    def flags(self, component: str) -> dict[str, str]:
        return dict(argument.split("=", 1) for argument in self.arguments(component) if "=" in argument)

    def selected_by(self, selector: dict) -> set[str]:
        return {component for component in ["prefill", "decode", "router"] if selects(selector, self.labels(component))}


def selects(selector: dict, labels: dict[str, str]) -> bool:
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "In" for expression in expressions)
    is_listed = all(labels.get(expression["key"]) in expression["values"] for expression in expressions)
    return is_listed and selector.get("matchLabels", {}).items() <= labels.items()
