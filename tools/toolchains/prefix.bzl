"""Tells build rules where a conda prefix is, without fetching it while packages are loaded."""

PrefixInfo = provider("An installed conda prefix.", fields = {"path": "Its absolute path."})

conda_prefix = rule(
    implementation = lambda ctx: [PrefixInfo(path = ctx.attr.path)],
    attrs = {"path": attr.string(mandatory = True)},
)
