"""The modules that imitate AMD's MORI have public names, although their code is private."""

import importlib
import importlib.util
import pickle

import pytest
import torch

import mori

MODULES = ["mori.cpp", "mori.io", "mori.ops", "mori.shmem"]


def test_a_bare_import_reaches_the_modules_and_loads_pytorch_only_then(program, run):
    source = """
    import sys
    assert "torch" not in sys.modules and "mori._compat" not in sys.modules
    assert mori.ops.EpDispatchCombineOp and mori.shmem.shmem_mype
    assert mori.cpp.TransferStatus is mori.io.TransferStatus
    """
    run(program(source))


@pytest.mark.parametrize("name", MODULES)
def test_classes_and_functions_name_their_public_module(name):
    module = importlib.import_module(name)
    homes = {getattr(module, member).__module__ for member in module.__all__}
    assert homes == {"mori.io" if name == "mori.cpp" else name}


def test_pickles_and_reprs_have_no_private_module():
    config = mori.ops.EpDispatchCombineConfig(torch.bfloat16, 0, 1, 64, 0, 0, 2, 32, 4, 2)
    for value in config, mori.io.RdmaBackendConfig(), mori.io.StatusCode.SUCCESS:
        packed = pickle.dumps(value)
        assert pickle.loads(packed) == value
        assert b"_compat" not in packed and "_compat" not in repr(value)


@pytest.mark.parametrize("name", ["mori.ops.dispatch_combine_v2", "mori.io.absent", "mori.cco"])
def test_probing_for_a_module_that_mori_lacks_raises_nothing(name):
    """`find_spec()` would raise if `mori.ops` and `mori.io` were modules, and not packages."""
    assert importlib.util.find_spec(name) is None
