"""Expert parallelism with autograd, for eager PyTorch, CUDA graphs and `torch.compile`."""

from mori.torch._layer import ExpertParallel, combine, dispatch

__all__ = ["ExpertParallel", "combine", "dispatch"]

# Makes tracebacks name this public module, and not the private one.
for _name in __all__:
    globals()[_name].__module__ = __name__
