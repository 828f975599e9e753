"""The chart, with the real Helm and a real API server."""

import subprocess

import pytest
import yaml

import normcheck
from support import models
from support.cluster import Cluster, Pod, helm_command
from support.images import ROOT
from support.running import eventually
from support.servers import Lab

CHART = ROOT / "helm"
ACCELERATORS = ["--values", CHART / "examples/accelerators.yaml"]
ADMIN_TOKEN, WORKER_TOKEN = "an-admin-token-for-tests", "a-worker-token-for-tests"


@pytest.fixture
def helm(tmp_path):
    return lambda *arguments: subprocess.run(**helm_command(tmp_path, *arguments), capture_output=True)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start()
        yield cluster


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def variables(workload):
    return {variable["name"]: variable.get("value") for variable in pod_spec(workload)["containers"][0]["env"]}


def render(helm, *flags):
    done = helm("template", "lab", CHART, *flags)
    assert done.returncode == 0, done.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each}


@pytest.mark.parametrize("flags", [[], ACCELERATORS])
def test_lint(helm, flags):
    done = helm("lint", "--strict", CHART, *flags)
    assert done.returncode == 0, done.stdout


def test_the_chart_names_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == normcheck.__version__


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("api.replicas=-1", "/api/replicas"),
        ("api.replica=3", "replica"),
        ("postgres.existingSecret=", "/postgres/existingSecret"),
        ("postgres.password=x", "password"),
        ("api.env.NORMCHECK_ADMIN_TOKEN=x", "NORMCHECK_ADMIN_TOKEN"),
        ("s3.url=/data", "/s3/url"),
        ("ingress.enabled=true", "/ingress/host"),
        ("pools.Big_GPU.replicas=1", "Big_GPU"),
        ("pools.cpu.drainSeconds=soon", "/pools/cpu/drainSeconds"),
        ("pools.cpu.resources.limits.memory=4GB", "/pools/cpu/resources/limits/memory"),
        ("pools.cpu.tolerations[0].effect=Never", "/pools/cpu/tolerations/0/effect"),
    ],
)
def test_the_schema_refuses(helm, setting, named):
    done = helm("template", CHART, "--set", setting)
    assert done.returncode != 0
    assert "schema" in done.stderr
    assert named in done.stderr


def test_a_pool_overrides_the_defaults_with_empty_values_too(helm, tmp_path):
    values = {
        "poolDefaults": {"env": {"A": 20_000_000, "B": "b"}, "tolerations": [{"operator": "Exists"}]},
        "pools": {
            "cpu": None,
            "idle": {"replicas": 0, "exclusiveNode": False, "tolerations": [], "env": {"B": 'it\'s: "#"\n'}},
            "plain": {},
        },
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    made = render(helm, "--values", tmp_path / "values.yaml")
    assert ("Deployment", "lab-worker-cpu") not in made
    idle, plain = made["Deployment", "lab-worker-idle"], made["Deployment", "lab-worker-plain"]
    assert (idle["spec"]["replicas"], plain["spec"]["replicas"]) == (0, 1)
    assert pod_spec(plain).keys() - pod_spec(idle).keys() == {"affinity", "tolerations"}
    assert (variables(idle)["A"], variables(idle)["B"], variables(plain)["B"]) == ("20000000", 'it\'s: "#"\n', "b")


def test_the_cpus_pool_leaves_the_accelerators_their_nodes(helm, cluster):
    lab, gpu, npu = (
        {"site": "lab"},
        {"nvidia.com/gpu.present": "true"},
        {"intel.feature.node.kubernetes.io/npu": "true"},
    )
    more = "poolDefaults.nodeSelector.site=lab,pools.gpu.nodeSelector.card=new"
    made = render(helm, *ACCELERATORS, "--set", more)
    pools = [made["Deployment", f"lab-worker-{name}"] for name in ("cpu", "npu", "gpu")]
    nodes = {"npu": lab | npu, "gpu": lab | gpu | {"card": "new"}, "elsewhere": {}}
    assert cluster.schedule(pools, nodes) == [None, "npu", "gpu"]
    assert cluster.schedule(pools, nodes | {"old": lab | gpu | {"card": "old"}}) == ["old", "npu", "gpu"]


def test_a_failed_migration_stops_the_install(cluster):
    cluster.add_secret("broken", {"database-url": "not a URL"})
    done = cluster.helm("install", "broken", CHART, "--set", "postgres.existingSecret=broken")
    assert done.returncode != 0
    assert "NORMCHECK_DATABASE_URL" in cluster.hooks[0].stderr
    assert "broken-migrate" in cluster.all("jobs")
    assert "broken-api" not in cluster.all("deployments")


def test_install_run_a_job_upgrade_and_uninstall(cluster, postgres, s3, tmp_path):
    with Lab(tmp_path, admin_token=ADMIN_TOKEN) as lab:
        lab.start_redis()
        urls = {"database-url": postgres(), "broker-url": lab.settings["NORMCHECK_BROKER_URL"]}
        cluster.add_secret("normcheck", urls | {"admin-token": ADMIN_TOKEN, "worker-token": WORKER_TOKEN})
        cluster.add_secret("normcheck-s3", s3.environment)
        place, bucket = s3.new_place()
        flags = ["normcheck", CHART, *ACCELERATORS, "--set", f"s3.url={place}"]
        done = cluster.helm("install", *flags)
        assert done.returncode == 0, done.stdout
        assert [hook.returncode for hook in cluster.hooks] == [0]
        assert "normcheck-migrate" not in cluster.all("jobs")

        made = {name.removeprefix("normcheck-"): each for name, each in cluster.all("deployments").items()}
        assert set(made) == {"api", "worker-cpu", "worker-gpu", "worker-npu"}
        for deployment in made.values():
            assert (answer := cluster.admit(deployment)).is_success, answer.text
        gpu, npu = pod_spec(made["worker-gpu"]), pod_spec(made["worker-npu"])
        assert gpu["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
        assert npu["containers"][0]["resources"]["limits"] == {"npu.intel.com/accel": "1"}
        assert gpu["nodeSelector"] == {"nvidia.com/gpu.present": "true"}
        assert gpu["tolerations"][0]["key"] == "nvidia.com/gpu"
        assert npu["securityContext"]["supplementalGroups"] == [992]
        assert gpu["terminationGracePeriodSeconds"] == 900
        service = cluster.all("services")["normcheck-api"]["spec"]
        labels = {name: each["spec"]["template"]["metadata"]["labels"] for name, each in made.items()}
        assert [name for name in made if service["selector"].items() <= labels[name].items()] == ["api"]

        moved = {"8000": str(lab.port), f"http://normcheck-api:{service['ports'][0]['port']}": lab.url}
        api, worker = Pod(cluster, made["api"], moved), Pod(cluster, made["worker-cpu"], moved)
        assert not {ADMIN_TOKEN, urls["database-url"], *s3.environment.values()} & set(worker.environment.values())
        assert not worker.passes("livenessProbe")
        for pod in (api, worker):
            process = pod.start()
            lab.callback(process.stop)
            process.until(lambda pod=pod: pod.passes("startupProbe"))
            assert pod.passes("livenessProbe")
        [joined] = eventually(lambda: lab.http.get("/workers").json()["workers"])
        assert joined["name"] == "node-1/cpu"
        job = lab.finished(lab.submit(models.two_outputs(tmp_path / "m.onnx"), "openvino:cpu,pool=cpu"))
        assert job["verdict"] == "pass"
        assert job["spec"]["model"]["sha256"] in str(bucket.list().collect())
        assert process.stop() == 0
        lab.redis.stop()
        assert not api.passes("startupProbe")
        assert api.passes("readinessProbe")

    ingress = "ingress.enabled=true,ingress.host=lab.example.org,ingress.tlsSecret=lab-tls,ingress.className=traefik"
    done = cluster.helm("upgrade", *flags, "--set", ingress, "--set", "image.tag=next,pools.cpu=null")
    assert done.returncode == 0, done.stdout
    assert len(cluster.hooks) == 1
    assert "https://lab.example.org" in done.stdout
    [rule] = cluster.all("ingresses")["normcheck-api"]["spec"]["rules"]
    assert rule["http"]["paths"][0]["backend"]["service"] == {"name": "normcheck-api", "port": {"name": "http"}}
    images = {pod_spec(each)["containers"][0]["image"] for each in cluster.all("deployments").values()}
    assert images == {f"localhost/normcheck-{name}:next" for name in ("api", "worker-cuda", "worker-npu")}

    assert cluster.helm("uninstall", "normcheck").returncode == 0
    assert not cluster.all("deployments")
    assert {"normcheck", "normcheck-s3"} <= cluster.all("secrets").keys()
