"""Runs MkDocs on the public modules of Python packages, and checks its pages.

It fails if a public module, class, function or property has no docstring, or if any public name
has no entry. A field needs no docstring of its own, since its class's docstring can describe it.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Only the reference's toolchain has it, and not the linter's.
import griffe  # type: ignore[import-not-found]


def public_modules(module: Any) -> Iterator[Any]:
    yield module
    for name, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from public_modules(member)


def public_items(module: Any) -> Iterator[tuple[str, Any]]:
    """Yields the module, its `__all__` and those classes' members, each with its public path."""
    yield module.path, module
    for name in module.exports:
        item = module[name]
        yield f"{module.path}.{name}", item
        if item.is_class:
            for member_name, member in item.all_members.items():
                if not member_name.startswith("_"):
                    yield f"{module.path}.{name}.{member_name}", member


def write_project(project: Path, modules: list[Any], search_paths: list[Path]) -> Path:
    """Writes a page for each module and an index, and returns the MkDocs configuration."""
    pages = project / "pages"
    pages.mkdir(parents=True)
    index = ["# Modules", ""]
    for module in modules:
        options = json.dumps({"members": module.exports})
        (pages / f"{module.path}.md").write_text(f"::: {module.path}\n    options: {options}\n")
        summary = module.docstring.lines[0] if module.docstring else ""
        index.append(f"- [`{module.path}`]({module.path}.md): {summary}")
    (pages / "index.md").write_text("\n".join(index) + "\n")
    settings = {
        "INHERIT": str(Path(__file__).resolve().with_name("mkdocs.yml")),
        "docs_dir": "pages",
        "nav": [{"Modules": "index.md"}, *({each.path: f"{each.path}.md"} for each in modules)],
        "plugins": {"mkdocstrings": {"handlers": {"python": {"paths": [*map(str, search_paths)]}}}},
    }
    config = project / "mkdocs.yml"
    config.write_text(json.dumps(settings))
    return config


def problems(module: Any, site: Path) -> Iterator[str]:
    page = (site / f"{module.path}.html").read_text()
    for path, item in public_items(module):
        if f'id="{path}"' not in page:
            yield f"the Python reference lacks {path}"
        is_field = item.is_attribute and "property" not in item.labels
        if not item.docstring and not is_field:
            yield f"{path} has no docstring"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a new directory for the input of MkDocs")
    parser.add_argument("site", type=Path, help="where the HTML goes")
    parser.add_argument("packages", type=Path, nargs="+")
    args = parser.parse_args()

    search_paths = [package.resolve().parent for package in args.packages]
    loader = griffe.GriffeLoader(search_paths=search_paths, allow_inspection=False)
    modules = [each for path in args.packages for each in public_modules(loader.load(path.name))]
    if unlisted := [module.path for module in modules if module.exports is None]:
        sys.exit(f"mori: public modules have no __all__: {', '.join(unlisted)}")

    config = write_project(args.project, modules, search_paths)
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "-f", config, "-d", args.site]
    # With --quiet, MkDocs would not count its warnings, and --strict would pass.
    built = subprocess.run(build, capture_output=True, text=True)
    if built.returncode != 0:
        sys.exit(built.stdout + built.stderr)
    if found := [problem for module in modules for problem in problems(module, args.site)]:
        sys.exit("\n".join(f"mori: {problem}" for problem in found))


if __name__ == "__main__":
    main()
