"""The manifests, the alerts and the bucket policy, with their own tools and a real server."""

import json
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import yaml

from tests.app.server.probes import MiB, noise
from tests.app.server.relays import Relay
from tests.app.server.services import ADMIN, READER, Administered
from tests.servers import Server
from treevault_app.cli import main
from treevault_app.server.settings import Settings

DEPLOY = Path(__file__).parents[2] / "deploy"


def run(program, *words, **options):
    found = shutil.which(program) or pytest.skip(f"`{program}` is not on PATH (see .ci/run)")
    done = subprocess.run([found, *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_alerts_fire_for_their_faults_alone():
    run("promtool", "check", "rules", DEPLOY / "alerts.yaml")
    run("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def action_of(method, target):
    """The right that AWS asks for. A request of any other kind is returned as it is."""
    if (method, target.count("list-type=2")) == ("GET", 1):
        return "s3:ListBucket"
    if method == "POST" and re.search(r"\?delete=?$", target):
        return "s3:DeleteObject"
    kinds = {"GET": "Get", "HEAD": "Get", "PUT": "Put", "DELETE": "Delete"}
    return f"s3:{kinds[method]}Object" if method in kinds and "?" not in target else target


@pytest.mark.slow
def test_a_server_with_the_manifests_settings_serves_its_probes_job_and_alerts(
    seaweed, monkeypatch
):
    objects = {o["kind"]: o for o in yaml.safe_load_all(run("kubectl", "kustomize", DEPLOY))}
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    [container], variables = pod["containers"], objects["ConfigMap"]["data"]
    assert (
        container["envFrom"][0]["configMapRef"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    )
    assert container["ports"][0]["containerPort"] == Settings.model_fields["port"].default
    assert int(variables["TREEVAULT_SHUTDOWN_SECONDS"]) < pod["terminationGracePeriodSeconds"]
    ours = {name.removeprefix("TREEVAULT_").lower() for name in variables if "TREEVAULT" in name}
    assert ours <= set(Settings.model_fields)

    data = variables.pop("TREEVAULT_DATA").replace("s3://BUCKET", seaweed.location())
    with Relay(seaweed) as bucket:
        environment = seaweed.environment | variables | {"AWS_ENDPOINT_URL": bucket.url}
        with Server(data, token=ADMIN, read_token=READER, environment=environment) as server:
            for probe in "readinessProbe", "livenessProbe", "startupProbe":
                assert httpx.get(server.url + container[probe]["httpGet"]["path"]).is_success
            service = Administered(server)
            with closing(service.http), service.open(service.project("1GB", "vision")) as vault:
                vault.save("run", noise(9 * MiB))
                assert (vault.load("run") == noise(9 * MiB)).all()
                [job] = objects["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"][
                    "containers"
                ]
                monkeypatch.setenv("TREEVAULT_TOKEN", ADMIN)
                assert main([*job["args"], "--vault", server.url]) == 0
                metrics = service.get("", READER, "/metrics").text
                vault.delete("run@0"), vault.gc()

    for name in re.findall(r"treevault_\w+", (DEPLOY / "alerts.yaml").read_text()):
        assert f"\n{name}{{" in metrics
    policy = json.loads((DEPLOY / "bucket-policy.json").read_text())
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    assert {action_of(method, target) for method, target, _ in bucket.seen} == allowed
