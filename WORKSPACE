workspace(name = "mori")

load("//tools/toolchains:repositories.bzl", "mori_repositories")

mori_repositories()
