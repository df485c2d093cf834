"""The Python samples of the docs, and the examples."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]


def on_two_ranks(*arguments):
    command = ["mori", "run", "-n", "2", "--", sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/diagnosis.md"])
def test_a_page_runs_as_one_program(page, tmp_path):
    samples = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    assert any("assert" in sample for sample in samples)
    (tmp_path / "page.py").write_text("\n".join(samples))
    on_two_ranks(tmp_path / "page.py")


def test_the_moe_example(device):
    assert "OK: 2 ranks" in on_two_ranks(ROOT / "examples/python/moe.py", "--device", device)
