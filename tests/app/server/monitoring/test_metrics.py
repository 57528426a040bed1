import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.app.server.probes import eventually
from tests.servers import Server


def sample(server, name, **labels):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    return sum(
        found.value
        for family in families
        for found in family.samples
        if found.name == name and labels.items() <= found.labels.items()
    )


def test_errors_are_counted_by_code_and_requests_by_route(shared, http, checkpoints):
    route = "/v1/runs/{run}/checkpoints/{at}"
    errors = sample(shared, "treevault_errors_total", code="not_found")
    requests = sample(shared, "treevault_requests_total", route=route, status="404")
    http.get(f"{checkpoints}/latest")
    assert sample(shared, "treevault_errors_total", code="not_found") == errors + 1
    assert sample(shared, "treevault_requests_total", route=route, status="404") == requests + 1


@pytest.mark.slow
def test_the_workers_counts_are_added_up(tmp_path):
    with Server(tmp_path / "data", workers=2) as server:

        def both_have_saved():
            httpx.post(f"{server.url}/v1/runs/run/checkpoints", json=1).raise_for_status()
            saves.append(1)
            return len({record["pid"] for record in server.requests()}) == 2

        saves = []
        eventually(both_have_saved)
        eventually(lambda: len(server.requests()) == len(saves))
        assert sample(server, "treevault_requests_total", status="201") == len(saves)
        assert sample(server, "treevault_request_seconds_count", method="POST") == len(saves)


def test_error_series_start_at_zero(http):
    assert 'treevault_errors_total{code="unreadable"} 0' in http.get("/metrics").text
