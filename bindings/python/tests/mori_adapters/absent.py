"""Placeholders for packages that the frameworks import, and that their adapters do not use."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from unittest import mock

import torch._dynamo  # which, like transformers, must see what is really installed
import torch._library.opaque_object
import transformers.utils.import_utils  # noqa: F401


class _Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.names:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        # `Object` is a base class, in tvm_ffi.
        return mock.MagicMock(name=spec.name, __version__="3.5.0", Object=type("Object", (), {}))

    def exec_module(self, module):
        pass


def fill_in(*names):
    """Makes placeholders for the named packages that are not installed, and gives their names."""
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    sys.meta_path.append(_Placeholders(missing))
    return missing


def fill_in_opaque_types():
    """vLLM registers a type for torch.compile in a way that PyTorch 2.10 lacks."""
    opaque = torch._library.opaque_object
    if importlib.util.find_spec("torch._opaque_base") or hasattr(opaque, "register_custom_class"):
        return []
    sys.modules["torch._opaque_base"] = types.SimpleNamespace(OpaqueBase=object)
    opaque.register_opaque_type = lambda *arguments, **keywords: None
    return ["torch._opaque_base"]
