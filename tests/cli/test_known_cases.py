"""Small inputs with a known right verdict, each run as its `case.json` says."""

import json

from support.running import cli

VERDICTS = {
    "pass": {"pass"},
    "fail": {"fail"},
    "not pass": {"fail", "inconclusive"},
    "not fail": {"pass", "inconclusive"},
}


def test_each_case_gets_its_verdict(shared, tmp_path):
    files, wrong = sorted(shared.glob("cases/*/case.json")), {}
    assert files
    for file in files:
        case, job = json.loads(file.read_text()), tmp_path / f"{file.parent.name}.json"
        done = cli("run", *case["args"], "--time", "0", "--no-diagnose", "--json", job, cwd=file.parent)
        if not job.exists() or json.loads(job.read_text())["verdict"] not in VERDICTS[case["expect"]]:
            wrong[file.parent.name] = done.stdout + done.stderr
    assert not wrong
