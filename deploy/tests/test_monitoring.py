import json
import re
import subprocess
from pathlib import Path

import yaml
from release import CHART, ROOT

HERE = Path(__file__).parent
ALERTS = CHART / "monitoring/alerts.yaml"
DASHBOARD = CHART / "monitoring/dashboard.json"


def promtool(*arguments: str | Path) -> None:
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def test_alerts_fire_when_they_should_and_only_then():
    promtool("test", "rules", HERE / "alert-cases.yaml")


def test_every_alert_has_a_case_and_a_line_in_the_manual():
    cases = yaml.safe_load((HERE / "alert-cases.yaml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check.get("exp_alerts")}
    assert fired == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert fired == set(re.findall(r"\| `(Kvfabric\w+)` \|", (ROOT / "docs/deploy.md").read_text()))


def test_every_query_of_the_dashboard_draws_a_line_with_its_legend(tmp_path):
    series = yaml.safe_load((HERE / "samples.yaml").read_text())
    checks = []
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"].replace("$cluster", "a").replace("$__rate_interval", "5m")
            # A line has a value above zero, and every label that its legend names.
            legend = ", ".join(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            unnamed = f" unless on ({legend}) vector(1)" if legend else ""
            expected = [{"labels": "{}", "value": 1}]
            checks.append({"expr": f"group(({query}) > 0{unnamed})", "eval_time": "10m", "exp_samples": expected})
    assert checks
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    cases = tmp_path / "cases.yaml"
    cases.write_text(json.dumps({"tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]}))
    promtool("test", "rules", cases)


def test_our_metrics_that_are_queried_exist():
    def source(*patterns: str) -> str:
        return "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))

    sources = {
        "vllm:kvfabric_": source("bindings/python/kvfabric/vllm/_stats.py"),
        "kvfabric_": source("cluster/src/**/metrics.rs"),
    }
    queries = ALERTS.read_text() + DASHBOARD.read_text()
    metrics = re.findall(r"((?:vllm:)?kvfabric_)(\w+?)(?:_total|_bucket|_sum|_count)?\{", queries)
    assert {prefix for prefix, _ in metrics} == sources.keys()
    assert [prefix + name for prefix, name in metrics if f'"{name}"' not in sources[prefix]] == []


def test_prometheus_scrapes_each_pod_on_its_port_with_metrics(full):
    for name, components, flag in [
        ("router", {"router"}, "--metrics-port"),
        ("servers", {"prefill", "decode"}, "--port"),
    ]:
        monitor = full.spec("PodMonitor", name)
        assert full.selected_by(monitor["selector"]) == components
        for component in components:
            ports = {port["name"]: port["containerPort"] for port in full.container(component)["ports"]}
            assert ports[monitor["podMetricsEndpoints"][0]["port"]] == int(full.flags(component)[flag])


def test_a_release_alerts_only_on_its_own_pods(full, tmp_path):
    relabelings = full.spec("PodMonitor", "servers")["podMetricsEndpoints"][0]["relabelings"]
    cluster = next(each["replacement"] for each in relabelings if each["targetLabel"] == "kvfabric_cluster")
    rules = tmp_path / "rules.yaml"
    rules.write_text(json.dumps(full.spec("PrometheusRule", "alerts")))
    promtool("check", "rules", rules)
    for rule in full.spec("PrometheusRule", "alerts")["groups"][0]["rules"]:
        assert set(re.findall(r"\{([^,}]*)", rule["expr"])) == {f'kvfabric_cluster="{cluster}"'}


def test_grafana_gets_the_dashboard_unchanged(full):
    assert full.objects["ConfigMap", "llm-dashboard"]["data"]["kvfabric.json"] == DASHBOARD.read_text()
