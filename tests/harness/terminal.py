"""Runs a command with one of its outputs on a terminal."""

import contextlib
import os
import pty
import subprocess


def shown_on_terminal(command, output: str, env) -> bytes:
    """What the command writes to `output`, which is "stdout" or "stderr"."""
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(command, env=env, **{"stdout": subprocess.DEVNULL, output: terminal}):
        os.close(terminal)
        # Reading fails once the other side has closed.
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    return shown
