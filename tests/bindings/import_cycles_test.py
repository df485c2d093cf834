"""No module of `mori` or `deep_ep` imports itself through others.

Every import statement counts, also one in a function or under `TYPE_CHECKING`. The test only reads
the sources, so it does not see the functions that the extension calls back while it runs.
"""

import ast
import graphlib
import unittest
from pathlib import Path

PYTHON = Path(__file__).parents[2] / "bindings/python"


def read_package(folder):
    """Maps the name of each module to its source. A package's name ends in `.__init__`."""
    return {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts): path.read_text()
        for path in folder.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }


def imported_names(module, source, modules):
    """Yields the dotted name of each module or package that `source` imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = module.split(".")[: -node.level] if node.level else []
            base = ".".join(filter(None, [*parent, node.module]))
            for alias in node.names:
                name = f"{base}.{alias.name}"
                yield name if name in modules or f"{name}.__init__" in modules else base


def dependencies(module, modules):
    """The modules that run because `module` imports them, with their packages' `__init__`."""
    found = set()
    for name in imported_names(module, modules[module], modules):
        found |= {name, f"{name}.__init__"}
        # A package that contains `module` has already started, and is not needed again.
        while (name := name.rpartition(".")[0]) and not module.startswith(f"{name}."):
            found.add(f"{name}.__init__")
    return found & modules.keys()


def find_cycle(modules):
    """The modules of one import cycle, or an empty list."""
    try:
        graphlib.TopologicalSorter(
            {name: dependencies(name, modules) for name in modules}
        ).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


class ImportsTest(unittest.TestCase):
    def setUp(self):
        self.modules = read_package(PYTHON / "mori") | read_package(PYTHON / "deepep/deep_ep")

    def test_the_packages_have_no_cycle(self):
        self.assertIn("mori._agent", dependencies("mori._compat.io.engine", self.modules))
        self.assertIn("mori.__init__", dependencies("deep_ep._buffer", self.modules))
        self.assertEqual(find_cycle(self.modules), [])

    def test_only_the_public_drop_in_modules_import_compat(self):
        importers = {
            name
            for name in self.modules
            if name.startswith("mori.") and not name.startswith("mori._compat.")
            if "mori._compat.__init__" in dependencies(name, self.modules)
        }
        self.assertEqual(importers, {"mori.io.__init__", "mori.ops.__init__", "mori.shmem"})

    def test_every_form_of_import_can_make_a_cycle(self):
        modules = {"p.__init__": "from p.a import A", "p.a": "from p import b", "p.b": ""}
        self.assertEqual(find_cycle(modules), [])
        for source in [
            "import p.a",
            "from p import A",
            "from . import a",
            "from .a import A",
            "def f():\n    from p.a import A",
            "if TYPE_CHECKING:\n    from p.a import A",
        ]:
            with self.subTest(source):
                self.assertIn("p.b", find_cycle(modules | {"p.b": source}))


if __name__ == "__main__":
    unittest.main()
