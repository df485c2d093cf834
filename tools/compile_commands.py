#!/usr/bin/env python3
"""Writes compile_commands.json for the host's C and C++. Arguments go to Bazel: --config=cuda."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def bazel(command: str, *arguments: str) -> str:
    # clangd cannot read g++'s precompiled headers.
    options = ["--no//tools/toolchains:preludes", *sys.argv[1:]]
    line = [str(ROOT / "tools/bazel"), command, *options, *arguments]
    return subprocess.check_output(line, cwd=ROOT, text=True)


def main() -> None:
    query = "mnemonic(CppCompile, //...)"
    actions = json.loads(bazel("aquery", "--output=jsonproto", "--noinclude_artifacts", query))
    output_base = subprocess.check_output(
        [ROOT / "tools/bazel", "info", "output_base"], cwd=ROOT, text=True
    ).strip()

    # Bazel's own directory of links changes with every build, so the paths go to their targets.
    def absolute(argument: str) -> str:
        return argument.replace("external/", f"{output_base}/external/", 1)

    commands = {}
    for action in actions["actions"]:
        arguments = action["arguments"]
        source = arguments[arguments.index("-c") + 1]
        commands[source] = {
            "directory": str(ROOT),
            "file": source,
            "arguments": [absolute(a) if a.startswith("external/") else a for a in arguments],
        }
    (ROOT / "compile_commands.json").write_text(json.dumps(list(commands.values()), indent=1))
    print(f"compile_commands.json has {len(commands)} files")


if __name__ == "__main__":
    main()
