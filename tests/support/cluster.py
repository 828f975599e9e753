"""A real kube-apiserver on etcd, with no controller and no node. The tests play the kubelet."""

import base64
import json
import os
import secrets
import signal
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx

from support.images import describe
from support.running import eventually
from support.servers import Process, bearer, free_port, program

_GROUPS = {"deployments": "apis/apps/v1", "ingresses": "apis/networking.k8s.io/v1", "jobs": "apis/batch/v1"}


def helm_command(folder, *arguments):
    """It knows of no cluster but the one in that folder."""
    environment = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    return {"args": [program("helm"), *map(str, arguments)], "env": environment, "text": True}


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def start(self):
        folder, port, token = self.folder, free_port(), secrets.token_hex()
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        etcd = ["--listen-client-urls", store, "--advertise-client-urls", store, "--listen-peer-urls", peer]
        self._start("etcd", *etcd, "--initial-advertise-peer-urls", peer, "--initial-cluster", f"default={peer}")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        key = ["ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", folder / "accounts.key"]
        subprocess.run([program("openssl"), *key], check=True)
        url, certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        server = self._start(
            "kube-apiserver",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=."),
            *(f"--etcd-servers={store}", "--token-auth-file=tokens.csv", "--endpoint-reconciler-type=none"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *(f"--service-account-issuer={url}", "--service-cluster-ip-range=10.0.0.0/24"),
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the default account
        )
        server.until((folder / "apiserver.key").exists)
        trust = ssl.create_default_context(cafile=certificate)
        client = httpx.Client(base_url=url, verify=trust, headers=bearer(token), timeout=60, trust_env=False)
        self.http = self.enter_context(client)
        server.until(lambda: self.http.get("/readyz").is_success)
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "lab"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
        namespace = {"name": "lab", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.http.post("/api/v1/namespaces", json={"metadata": namespace}).raise_for_status()

    def path(self, kind):
        return f"/{_GROUPS.get(kind, 'api/v1')}/namespaces/lab/{kind}"

    def all(self, kind):
        return {item["metadata"]["name"]: item for item in self.http.get(self.path(kind)).json()["items"]}

    def add_secret(self, name, entries):
        self.http.post(
            self.path("secrets"), json={"metadata": {"name": name}, "stringData": entries}
        ).raise_for_status()

    def admit(self, workload):
        """The server's answer to a pod of this Deployment or Job."""
        pod = workload["spec"]["template"]
        pod = {"metadata": pod["metadata"] | {"name": "trial"}, "spec": pod["spec"]}
        return self.http.post(self.path("pods"), json=pod, params={"dryRun": "All"})

    def schedule(self, workloads, nodes):
        """The node, or None, that a real scheduler gives a pod of each workload in turn. `nodes` has their labels."""
        room = {"cpu": "8", "memory": "32Gi", "pods": "9", "nvidia.com/gpu": "1", "npu.intel.com/accel": "1"}
        with ExitStack() as stack:
            for name, labels in nodes.items():
                node = {"metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}}}
                self.http.post("/api/v1/nodes", json=node | {"status": {"capacity": room}}).raise_for_status()
                stack.callback(self.http.delete, f"/api/v1/nodes/{name}")
                # No controller lifts the taint of a new node.
                self.http.put(f"/api/v1/nodes/{name}", json=node).raise_for_status()
            flags = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
            stack.callback(self._start("kube-scheduler", *flags).stop)
            return [self._place(workload, stack) for workload in workloads]

    def _place(self, workload, stack):
        pod, name = workload["spec"]["template"], workload["metadata"]["name"]
        pod = {"metadata": pod["metadata"] | {"name": name}, "spec": pod["spec"]}
        self.http.post(self.path("pods"), json=pod).raise_for_status()
        stack.callback(self.http.delete, f"{self.path('pods')}/{name}", params={"gracePeriodSeconds": 0})
        eventually(lambda: self.all("pods")[name]["status"].get("conditions"))
        return self.all("pods")[name]["spec"].get("nodeName")

    def helm(self, *arguments):
        """Runs the migration hook's pod when it appears, and reports its end as the Job controller would."""
        command = helm_command(self.folder, *arguments, "--timeout=100s")
        earlier = {job["metadata"]["uid"] for job in self.all("jobs").values()}

        def new_jobs():
            return [job for job in self.all("jobs").values() if job["metadata"]["uid"] not in earlier]

        self.hooks = []
        with subprocess.Popen(**command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as helm:
            eventually(lambda: helm.poll() is not None or new_jobs())
            for job in new_jobs():
                assert self.admit(job).is_success
                done = Pod(self, job).run()
                self.hooks.append(done)
                self._end(job, succeeded=done.returncode == 0)
            output = helm.communicate()[0]
        return subprocess.CompletedProcess(arguments, helm.returncode, output)

    def _end(self, job, succeeded):
        now = job["metadata"]["creationTimestamp"]
        kinds = ["SuccessCriteriaMet", "Complete"] if succeeded else ["FailureTarget", "Failed"]
        status = {"startTime": now, "conditions": [{"type": kind, "status": "True"} for kind in kinds]}
        status |= {"succeeded": 1, "completionTime": now} if succeeded else {"failed": 3}
        answer = self.http.put(f"{self.path('jobs')}/{job['metadata']['name']}/status", json=job | {"status": status})
        assert answer.is_success, answer.text

    def _start(self, name, *flags):
        process = Process([program(name), *flags], self.folder / f"{name}.log", signal.SIGKILL, cwd=self.folder, env={})
        self.callback(process.stop)
        return process


class Pod:
    """A workload's container as a local process. `moved` gives the local form of its addresses."""

    def __init__(self, cluster, workload, moved=()):
        [self.container] = workload["spec"]["template"]["spec"]["containers"]
        self._cluster, self._moved = cluster, {"0.0.0.0": "127.0.0.1"} | dict(moved)
        self._home = cluster.folder / secrets.token_hex(4)
        self._mounts = [mount["mountPath"] for mount in self.container["volumeMounts"]]
        for mount in self._mounts:
            Path(f"{self._home}{mount}").mkdir(parents=True)
        image = describe(self.container["image"].partition("normcheck-")[2].partition(":")[0])
        self._command = [*image.entrypoint, *map(self._local, self.container["args"])]
        settings = {"HOME": "/home/normcheck"} | image.environment
        for source in self.container.get("envFrom", ()):
            settings |= self._secret(source["secretRef"]["name"])
        settings |= {variable["name"]: self._value(variable) for variable in self.container["env"]}
        self.environment = {name: self._local(value) for name, value in settings.items()}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
        self.environment |= {key: value for key, value in os.environ.items() if key == "PYTHONPYCACHEPREFIX"}

    def run(self, command=None):
        return subprocess.run(command or self._command, env=self.environment, capture_output=True, text=True)

    def start(self):
        return Process(self._command, self._home / "log", env=self.environment, cwd=self._home)

    def passes(self, kind):
        probe = self.container[kind]
        if "exec" in probe:
            return self.run(probe["exec"]["command"]).returncode == 0
        ports = {port["name"]: self._local(str(port["containerPort"])) for port in self.container["ports"]}
        url = f"http://127.0.0.1:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}"
        # The kubelet names the pod's own address, and has no token.
        return httpx.get(url, headers={"Host": "10.1.2.3:8000"}, timeout=60, trust_env=False).is_success

    def _value(self, variable):
        match variable.get("valueFrom"):
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self._secret(name)[key]
            case {"fieldRef": {"fieldPath": "spec.nodeName"}}:
                return "node-1"
        return variable["value"]

    def _secret(self, name):
        data = self._cluster.all("secrets")[name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _local(self, text):
        if text.startswith("/"):
            assert text.startswith(tuple(self._mounts)), f"{text} is on the read-only root"
            return f"{self._home}{text}"
        return self._moved.get(text, text)
