"""What the commands write to terminals and pipes."""

import json
import os
import subprocess

import pytest

from harness.jobs import WORKER, output_of, with_driver
from harness.terminal import shown_on_terminal

STEERING = "\x7f\x9b\u202e\u2066"


@pytest.fixture
def recording(sim, python):
    env = with_driver(sim)
    return sim.run(python, WORKER, "launch", "check", env=env, fault="lookup:1:700").recording


@pytest.mark.parametrize("command", ["report --json", "timeline --json", "timeline --perfetto -"])
def test_json_escapes_what_could_steer_a_terminal(sim, recording, command):
    (path,) = recording.glob("timeline-*")
    path.write_text(path.read_text().replace('"lookup"', f'"é{STEERING}"'))
    text = output_of(sim, *command.split(), path)
    assert not set(text) & set(STEERING)
    assert r"é\u007f\u009b\u202e\u2066" in text
    assert json.loads(text)


def test_an_unknown_kind_is_refused(sim, cublame, recording):
    result = sim.bare(cublame, "timeline", "--kind", "launch,nope", recording)
    assert (result.status, result.stdout) == (2, "")
    assert "nope" in result.stderr


@pytest.mark.parametrize(("no_color", "is_coloured"), [(None, True), ("", True), ("1", False)])
def test_no_color_is_obeyed_on_a_terminal(sim, cublame, recording, no_color, is_coloured):
    env = sim.variables({"TERM": "xterm", "NO_COLOR": no_color})
    shown = shown_on_terminal([cublame, "report", recording], "stdout", env)
    assert b"illegal memory access" in shown
    assert (b"\x1b[" in shown) == is_coloured


@pytest.mark.parametrize("command", ["report", "report --json", "timeline", "timeline --json"])
def test_a_closed_pipe_is_no_error(sim, cublame, recording, command):
    reader, writer = os.pipe()
    os.close(reader)
    words = [cublame, *command.split(), recording]
    done = subprocess.run(
        words, stdout=writer, stderr=subprocess.PIPE, env=sim.variables(), check=False
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
