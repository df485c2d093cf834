load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")
load("@mori//tools/toolchains:prefix.bzl", "conda_prefix")
load("@rules_cc//cc:defs.bzl", "cc_library", "cc_toolchain")

package(default_visibility = ["//visibility:public"])

conda_prefix(
    name = "prefix",
    path = "%{prefix}",
)

cc_library(
    name = "absl",
    srcs = ["libabsl.a"],
    hdrs = glob(["absl/**"]),
    includes = ["absl"],
)

cc_library(
    name = "cli11",
    hdrs = glob(["cli11/**"]),
    includes = ["cli11"],
)

# Headers alone: conda-forge has only a shared libhwy, which the library must not need. So
# assertions, which call into it, are off.
cc_library(
    name = "highway",
    defines = ["HWY_IS_DEBUG_BUILD=0"],
    includes = ["highway"],
    textual_hdrs = glob(["highway/**"]),
)

cc_library(
    name = "gtest",
    testonly = True,
    hdrs = glob(["gtest/**"]),
    includes = ["gtest"],
    linkopts = [
        "-lgmock",
        "-lgtest",
    ],
)

# What a test binary loads, for hosts that have no toolchain.
filegroup(
    name = "runtime_libraries",
    srcs = glob(["lib/*"]),
)

cc_toolchain_config(
    name = "gcc_config",
    abi_libc_version = "2.28",
    abi_version = "gcc",
    compile_flags = [
        "-fstack-protector",
        "-ffunction-sections",
        "-fdata-sections",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        # Sums must round the same way whichever instruction set is chosen.
        "-ffp-contract=off",
    ],
    compiler = "gcc",
    cpu = "k8",
    cxx_builtin_include_directories = ["%{prefix}"],
    cxx_flags = [
        "-std=c++20",
        # Collecting less often takes a tenth off the time.
        "--param=ggc-min-heapsize=700000",
    ],
    dbg_compile_flags = ["-g"],
    host_system_name = "local",
    link_flags = [
        "-B%{prefix}/bin",
        "-fuse-ld=mold",
        "-pthread",
        "-L%{prefix}/lib",
        "-Wl,--as-needed",
        "-Wl,--gc-sections",
        "-Wl,-z,relro,-z,now",
    ],
    link_libs = [
        "-lstdc++",
        "-lm",
    ],
    opt_compile_flags = [
        "-O2",
        "-DNDEBUG",
    ],
    target_libc = "glibc",
    target_system_name = "x86_64-conda-linux-gnu",
    tool_paths = {tool: "%{prefix}/bin/x86_64-conda-linux-gnu-" + tool for tool in [
        "ar",
        "cpp",
        "gcc",
        "gcov",
        "ld",
        "nm",
        "objcopy",
        "objdump",
        "strip",
    ]} | {"llvm-cov": "/bin/false"},
    toolchain_identifier = "conda-gcc",
    unfiltered_compile_flags = ["-fno-canonical-system-headers"],
)

filegroup(name = "nothing")

cc_toolchain(
    name = "gcc",
    all_files = ":nothing",
    compiler_files = ":nothing",
    dwp_files = ":nothing",
    linker_files = ":nothing",
    objcopy_files = ":nothing",
    strip_files = ":nothing",
    toolchain_config = ":gcc_config",
)
