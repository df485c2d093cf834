"""The order of mori's layers. A package may depend only on those before it."""

_LAYERS = ["base", "kernels", "device", "bootstrap", "memory", "verbs", "net", "queue", "channel", "proxy", "comm", "shmem", "ops"]

# The C interface, and the project's own programs and test support may use any layer.
_ABOVE_ALL = ["//capi:__subpackages__", "//examples:__subpackages__", "//tests:__subpackages__", "//tools:__subpackages__"]

def layers_above():
    """The default visibility of the calling package.

    Returns:
      Its own layer, the later ones, and what is above all of them.
    """
    layer = native.package_name().split("/")[1]
    later = _LAYERS[_LAYERS.index(layer):] if layer != "io" else []

    # The transfer engine needs no communicator.
    if layer == "io" or "queue" in later:
        later.append("io")
    return ["//mori/%s:__subpackages__" % name for name in later] + _ABOVE_ALL
