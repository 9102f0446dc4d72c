import json
import re

import pytest
from prometheus_client import REGISTRY

from tests.deploy.containers import DEPLOY

PANELS = json.loads((DEPLOY / "grafana/warmline.json").read_text())["panels"]
FROM_PROMETHEUS = {"job", "instance"}


@pytest.fixture
async def served(start_gateway):
    page = await (await start_gateway()).http.get("/metrics")
    return set(re.findall(r"^# TYPE (\w+)", page.text, re.MULTILINE))


def labels_of(metric):
    """From its declaration, since a label is served only once it has a value."""
    return FROM_PROMETHEUS.union(getattr(REGISTRY._names_to_collectors[metric], "_labelnames", ()))


async def test_the_dashboard_uses_only_metrics_and_labels_that_exist(served):
    for target in (target for panel in PANELS for target in panel["targets"]):
        metrics = set(re.findall(r"(\w+)\{", target["expr"]))
        grouped = re.findall(r"by \((\w+)\)", target["expr"])
        shown = re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        assert metrics and metrics <= served
        assert all(labels_of(metric) >= {*grouped, *shown} for metric in metrics), target


async def test_the_operations_guide_names_only_metrics_that_exist(served):
    named = set(re.findall(r"warmline_\w+", (DEPLOY.parent / "docs/operations.md").read_text()))
    assert named and named <= served
