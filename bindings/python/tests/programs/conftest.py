"""These tests start whole programs."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def program(tmp_path, device):
    """Gives the command for a script, in which `DEVICE` is set and `mori` is imported."""

    def write(source):
        path = tmp_path / "program.py"
        path.write_text(f"import mori\nDEVICE = {device!r}\n" + textwrap.dedent(source))
        return [sys.executable, str(path)]

    return write


@pytest.fixture
def run():
    def finish(command, code=0, **keywords):
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)
        assert result.returncode == code, result.stdout + result.stderr
        return result

    return finish


@pytest.fixture
def serve(program):
    """Starts a script, which reads and prints lines."""

    @contextlib.contextmanager
    def start(source, **variables):
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        with subprocess.Popen(program(source), **pipes, text=True, env=os.environ | variables) as p:
            try:
                yield p
            finally:
                p.kill()

    return start


@pytest.fixture
def place(device):
    return "cpu" if device == "cpu" else "cuda"


@pytest.fixture
def on_nodes(program):
    """Gives the command for a script with a rank for each letter, which names its node."""

    def command(nodes, source):
        place = f"""
    import os
    RANK = int(os.environ["MORI_RANK"])
    os.environ["MORI_NODE_ID"] = {nodes!r}[RANK]
    def say(*words):
        os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""
        launcher = ["mori", "run", "-n", str(len(nodes)), "--keep-going", "--"]
        return launcher + program(place + source)

    return command
