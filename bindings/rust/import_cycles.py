"""Fails if modules of a Rust crate import each other in a cycle.

A name that a module re-exports counts as an import of the module that defines it. Each folder is
also checked as a whole against its siblings. Links in comments are no imports.
"""

import argparse
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# A module or an item, by its path from the crate's root.
Name = tuple[str, ...]


def read_modules(source: Path) -> dict[Name, str]:
    """Returns each file's code, without comments and without the unit tests at its end."""
    modules = {}
    for file in sorted(source.rglob("*.rs")):
        name = file.relative_to(source).with_suffix("").parts
        code = re.sub(r"//.*", "", file.read_text()).split("#[cfg(test)]\nmod tests")[0]
        modules[name[:-1] if name[-1] in ("lib", "mod") else name] = code
    return modules


def paths_in(code: str) -> Iterator[Name]:
    """Yields each path in `code`, with `a::{b, c}` expanded to `a::b` and `a::c`."""
    innermost = re.compile(r"([\w:]+::)\{([^{}]*)\}")
    while innermost.search(code):
        code = innermost.sub(
            lambda group: ", ".join(group[1] + item.strip() for item in group[2].split(",")), code
        )
    for path in re.findall(r"\w+(?:::\w+)+", code):
        yield tuple(path.split("::"))


def defining_module(modules: dict[Name, str], start: Name, path: Name) -> Name:
    """Follows `path` from the module `start`, through submodules and re-exports."""
    if not path:
        return start
    first, rest = path[0], path[1:]
    if first == "crate":
        return defining_module(modules, (), rest)
    if first == "super":
        return defining_module(modules, start[:-1], rest)
    if first == "self":
        return defining_module(modules, start, rest)
    if (*start, first) in modules:
        return defining_module(modules, (*start, first), rest)
    for statement in re.findall(r"^pub(?:\(\w+\))? use ([^;]+);", modules[start], re.MULTILINE):
        for exported in paths_in(statement):
            if exported[-1] == first:
                return defining_module(modules, start, exported)
    return start


def import_graph(modules: dict[Name, str]) -> dict[Name, set[Name]]:
    graph: dict[Name, set[Name]] = defaultdict(set)
    for module, code in modules.items():
        for path in paths_in(code):
            # `crate::sys` is the root's name for another crate.
            is_own = path[0] in ("crate", "super", "self") or (*module, path[0]) in modules
            if not is_own or path[:2] == ("crate", "sys"):
                continue
            target = defining_module(modules, module, path)
            for depth in range(1, max(len(module), len(target)) + 1):
                if module[:depth] != target[:depth]:
                    graph[module[:depth]].add(target[:depth])
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the crate's src directory")
    graph = import_graph(read_modules(parser.parse_args().source))
    if not graph:
        sys.exit("mori: found no imports between Rust modules")
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join("::".join(("crate", *name)) for name in reversed(error.args[1]))
        sys.exit(f"mori: Rust modules import each other: {cycle}")


if __name__ == "__main__":
    main()
