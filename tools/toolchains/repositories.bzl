"""One repository per conda prefix. Bazel fetches each only when a requested target needs it."""

load(":flags.bzl", "PYTHON_VERSIONS")
load(":offline_rules.bzl", "offline_rules")

def _run(ctx, command):
    result = ctx.execute(command, timeout = 3600)
    if result.return_code:
        fail("%s failed:\n%s" % (command[0], result.stderr))
    return result.stdout.strip()

def _prefix_impl(ctx):
    ctx.report_progress("Installing from conda-forge")
    prefix = _run(ctx, [ctx.path(ctx.attr._install), ctx.path(ctx.attr.packages)])
    ctx.watch(prefix + "/.complete")
    cpu = _run(ctx, ["uname", "-m"])
    names = {
        "cpu": cpu,
        "cuda_target": "targets/%s-linux" % ("sbsa" if cpu == "aarch64" else cpu),
        "packages": ctx.path(ctx.attr.packages).basename,
        "prefix": prefix,
        "triple": cpu + "-conda-linux-gnu",
    }
    for link, target in ctx.attr.links.items():
        ctx.symlink(prefix + "/" + target.format(**names), link)
    substitutions = {"%{" + name + "}": value for name, value in names.items()}
    ctx.template("BUILD.bazel", ctx.attr.build_file, substitutions, executable = False)

    # Each set of static libraries becomes one archive, so that their link order does not matter.
    for archive, stem in ctx.attr.merged_archives.items():
        members = [str(f) for f in ctx.path(prefix + "/lib").readdir() if f.basename.startswith(stem)]
        script = ["create " + archive] + ["addlib " + m for m in sorted(members) if m.endswith(".a")]
        ctx.file("merge.mri", "\n".join(script + ["save", "end", ""]))
        _run(ctx, ["sh", "-c", '"$0" -D -M < merge.mri', "{prefix}/bin/{triple}-ar".format(**names)])

_prefix = repository_rule(
    implementation = _prefix_impl,
    attrs = {
        "build_file": attr.label(),
        "links": attr.string_dict(doc = "Path in the repository to path in the prefix, which may have {cpu} or {cuda_target}."),
        "merged_archives": attr.string_dict(doc = "Archive to make, to its members' name stem."),
        "packages": attr.label(),
        "_install": attr.label(default = ":install.sh"),
    },
    environ = ["HOME", "MORI_CACHE_DIR", "XDG_CACHE_HOME"],
)

def _conda(name, build_file = None, **kwargs):
    _prefix(
        name = "mori_" + name,
        build_file = Label(":%s.BUILD" % (build_file or name)),
        packages = Label(":packages/%s.txt" % name),
        **kwargs
    )

def _conda_repositories():
    """Declares the repositories. MODULE.bazel must name each one in its use_repo()."""
    _conda(
        "sdk",
        links = {
            "absl/absl": "include/absl",
            "cli11/CLI": "include/CLI",
            "gtest/gmock": "include/gmock",
            "gtest/gtest": "include/gtest",
            "highway/hwy": "include/hwy",
        } | {"lib/" + name: "lib/" + name for name in [
            "libgcc_s.so.1",
            "libgmock.so.1.14.0",
            "libgtest.so.1.14.0",
            "libstdc++.so.6",
        ]},
        merged_archives = {"libabsl.a": "libabsl_"},
    )
    _conda("cuda", links = {"include/cuda.h": "{cuda_target}/include/cuda.h"})
    _conda(
        "drivers",
        links = {"include/" + name: "{cuda_target}/include/" + name for name in ["cuda.h", "nvml.h"]} | {
            "include/hsa": "include/hsa",
            "libamdhip64.so": "lib/libamdhip64.so",
            "libnuma.so.1": "lib/libnuma.so.1",
        },
    )
    _conda("fuzz", links = {"libfuzzer.a": "lib/clang/21/lib/linux/libclang_rt.fuzzer-{cpu}.a"})
    _conda("hip", links = {"llvm-objdump": "bin/llvm-objdump"})
    _conda(
        "hip_runtime",
        links = {
            "include/hip": "lib/python3.11/site-packages/triton/backends/amd/include/hip",
            "include/hsa": "lib/python3.11/site-packages/triton/backends/amd/include/hsa",
            "libamdhip64.so": "lib/libamdhip64.so",
        },
    )
    _conda("libfabric", build_file = "verbs", links = {"include/rdma": "include/rdma"})
    _conda("libfabric_runtime", links = {"libfabric.so.1": "lib/libfabric.so.1"})
    _conda(
        "mpi",
        links = {"include/" + name: "include/" + name for name in ["mpi.h", "mpi_portable_platform.h"]} | {"mpirun": "bin/mpirun"},
    )
    _conda("pytest", links = {"python": "bin/python"})
    for version in PYTHON_VERSIONS:
        _conda(
            "python" + version.replace(".", ""),
            build_file = "python",
            links = {
                "dlpack/dlpack": "include/dlpack",
                "nanobind": "lib/python%s/site-packages/nanobind" % version,
                "python": "include/python" + version,
            },
        )
    _conda("rust", links = {"cargo": "bin/cargo"})
    _conda("sodium", links = {"include/sodium": "include/sodium", "libsodium.a": "lib/libsodium.a"})
    _conda("tidy")
    _conda("transformers", build_file = "pytest", links = {"python": "bin/python"})
    _conda("verbs", links = {"include/" + name: "include/" + name for name in ["infiniband", "rdma"]})
    _conda("xz", links = {"xz": "bin/xz"})

# buildifier: disable=unnamed-macro
def mori_repositories():
    """For a WORKSPACE: declares everything that mori builds with, and registers its C++ toolchain."""
    offline_rules()
    _conda_repositories()
    native.register_toolchains(str(Label(":gcc")))

def _extension_impl(ctx):
    _conda_repositories()

    # The list is always the same, so a user's lock file need not record it.
    return ctx.extension_metadata(reproducible = True)

conda = module_extension(
    doc = "For Bzlmod: the conda prefixes that mori builds with.",
    implementation = _extension_impl,
)
