"""The commands of "Add a board to the lab" that need neither root nor a package index, against a real sshd."""

import json
import re
import runpy
import shlex
from pathlib import Path

from typer.testing import CliRunner

from normcheck.execute import devices
from normcheck.schema.targets import Target
from normcheck_cli.main import make_app

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "add-a-board.md").read_text()


def test_the_pages_address_and_configuration_reach_a_board_and_its_commands_pass(board, tmp_path, monkeypatch):
    examples = runpy.run_path(str(DOCS / "example_files.py"))
    examples["save_model"](tmp_path / "net.onnx", examples["MODELS"]["net.onnx"])
    # The worker's settings, with the sshd's keys in the place of those that the page makes.
    files = dict(re.findall(r"cat >+ (\S+) <<'END'\n(.*?)END", PAGE.replace("/etc/normcheck", str(tmp_path)), re.S))
    settings = dict(line.split("=", 1) for line in files["worker.env"].splitlines())
    assert f"$ export NORMCHECK_BOARD_PI={settings['NORMCHECK_BOARD_PI']}\n" in PAGE
    settings["NORMCHECK_BOARD_PI"] = settings["NORMCHECK_BOARD_PI"].replace("ssh://lab@pi.local", board.url)
    (tmp_path / "ssh_config").write_text(f"{files['ssh_config']}IdentityAgent none\n")
    (tmp_path / "board_key").symlink_to(board.folder / "user")
    (tmp_path / "known_hosts").symlink_to(board.folder / "known_hosts")

    [block] = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
    monkeypatch.chdir(tmp_path)
    # Starting every other runtime would only take long.
    monkeypatch.setattr(devices, "known_targets", lambda: [Target.parse("onnxruntime:cpu")])
    app = make_app(["devices", "run"])
    listed, ran = (CliRunner().invoke(app, shlex.split(line)[1:], env=settings) for line in block.splitlines())
    assert (listed.exit_code, ran.exit_code) == (0, 0), listed.output + ran.output
    assert "onnxruntime:cpu,board=pi" in listed.stdout
    [run] = json.loads((tmp_path / "pi.json").read_text())["runs"]
    assert (run["outcome"], run["environment"]["board"]) == ("pass", "pi")
