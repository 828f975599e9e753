"""The guide's commands, read from the page.

Each section is one test. Its `sh` blocks run in one shell, after those of the first section, which is the set-up.
A command must exit with 0, unless it ends in a comment such as `# exits with 1`. Port 8000 becomes a free one.
"""

import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.servers import CPU_ONLY, free_port

ROOT = Path(__file__).parents[2]


def commands_by_section(page):
    sections = {}
    for section in page.split("\n## ")[1:]:
        blocks = "".join(re.findall(r"```sh\n(.*?)```", section, re.S))
        sections[section.partition("\n")[0]] = list(filter(str.strip, blocks.replace("\\\n", "").splitlines()))
    return sections


def checked(command):
    """The command, and then a line that ends the shell unless it exited as the page says."""
    expected = found[1] if (found := re.search(r"# exits with (\d+)$", command)) else 0
    return (
        f'{command}\ncode=$?; [ $code = {expected} ] || {{ echo "exit code $code:" {shlex.quote(command)}; exit 1; }}'
    )


@pytest.fixture
def follow(script_path, tmp_path):
    return partial(run_in_shell, script_path, tmp_path)


def run_in_shell(path, folder, commands):
    """The shell's exit code, and all that was printed."""
    port = str(free_port())
    script = re.sub(r"\b8000\b", port, "\n".join([*map(checked, commands), "wait"]))
    environment = {
        "PATH": path,
        "PYTHONPATH": "",  # without the tests' own adapters
        "TMPDIR": str(folder),
        "NORMCHECK_URL": f"http://127.0.0.1:{port}",
        "NORMCHECK_DATA_DIR": str(folder / "data"),
        "no_proxy": "127.0.0.1",
    }
    with (folder / "output").open("w") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-c", script], cwd=ROOT, env=os.environ | CPU_ONLY | environment, **options)
    try:
        return shell.wait(250), (folder / "output").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


JOBS = commands_by_section((ROOT / "docs/guide.md").read_text())
SET_UP = JOBS.pop("Set up")


@pytest.mark.parametrize("job", JOBS)
def test_the_commands_exit_as_the_page_says(job, follow):
    assert JOBS[job], "the section has no commands"
    code, output = follow([*SET_UP, *JOBS[job]])
    assert code == 0, output


def test_the_page_on_exports_runs_and_prints_what_it_shows(follow):
    if not all(map(find_spec, ("torch", "onnxscript"))):
        pytest.skip("it needs torch and onnxscript")
    page = (ROOT / "docs/exports.md").read_text()
    # In one shell, since its set-up is slow.
    code, output = follow([line for lines in commands_by_section(page).values() for line in lines])
    assert code == 0, output
    shown = re.findall(r"^  (?:step: .*|module: .*)|net\.py:\d+: .*", page, re.M)
    assert len(shown) == 3
    assert [line for line in shown if line not in output] == []


def test_the_page_on_quantised_models_runs_and_names_the_layer_that_it_shows(follow):
    page = (ROOT / "docs/quantised.md").read_text()
    code, output = follow([line for lines in commands_by_section(page).values() for line in lines])
    assert code == 0, output
    assert re.search(r"nodes_to_exclude=\[.*?\]", page)[0] in output


def test_the_page_on_language_models_runs_and_names_the_step_that_it_shows(follow):
    page = (ROOT / "docs/language-model.md").read_text()
    code, output = follow([line for lines in commands_by_section(page).values() for line in lines])
    assert code == 0, output
    shown = re.findall(r"cache: step \d+ of prompt \d+|node '\w+'|reference: '.*", page)
    assert len(shown) == 3
    assert [line for line in shown if line not in output] == []


@pytest.mark.parametrize("command", ["false", "true   # exits with 1", "(exit 3)   # exits with 1"])
def test_another_exit_code_is_noticed(command, follow):
    assert follow([command, "true"])[0] == 1
