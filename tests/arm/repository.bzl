"""Installs the compiler and libraries for aarch64 when a build needs them."""

def _install(ctx, *command):
    result = ctx.execute([ctx.path(label) for label in command], timeout = 3600)
    if result.return_code:
        fail("installing the tools for aarch64 failed:\n" + result.stderr)
    prefix = result.stdout.strip()
    ctx.watch(prefix + "/.complete")
    return prefix

def _arm_impl(ctx):
    ctx.report_progress("Installing the tools for aarch64")
    for packages in ctx.attr._packages:
        ctx.watch(packages)
    prefix = _install(ctx, ctx.attr._install)
    ctx.file("directory", prefix, executable = False)
    ctx.symlink(prefix + "/libraries/include/absl", "absl/absl")
    abseil = [f.basename for f in ctx.path(prefix + "/libraries/lib").readdir() if f.basename.startswith("libabsl_")]
    ctx.template("BUILD.bazel", ctx.attr._build_file, executable = False, substitutions = {
        "%{abseil}": " ".join(["-l:" + name for name in sorted(abseil) if name.endswith(".so")]),
        "%{prefix}": prefix,
    })
    sodium = _install(ctx, ctx.attr._install_packages, ctx.attr._sodium_packages)
    ctx.symlink(sodium + "/include/sodium", "sodium/include/sodium")
    ctx.symlink(sodium + "/lib/libsodium.a", "sodium/libsodium.a")
    ctx.template("sodium/BUILD.bazel", ctx.attr._sodium_build_file, executable = False)

arm_repository = repository_rule(
    implementation = _arm_impl,
    attrs = {
        "_build_file": attr.label(default = ":arm.BUILD"),
        "_install": attr.label(default = ":install.sh"),
        "_install_packages": attr.label(default = "//tools/toolchains:install.sh"),
        "_packages": attr.label_list(default = [":arm_libraries.txt", "//tools/toolchains:packages/sdk.txt"]),
        "_sodium_build_file": attr.label(default = "//tools/toolchains:sodium.BUILD"),
        "_sodium_packages": attr.label(default = ":arm_sodium.txt"),
    },
    environ = ["HOME", "MORI_CACHE_DIR", "XDG_CACHE_HOME"],
)
