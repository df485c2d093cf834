load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    copts = [
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
        "-w",
    ],
    defines = ["NB_COMPACT_ASSERTIONS"] + (["Py_LIMITED_API=0x030C0000"] if "%{packages}" == "python312.txt" else []),
    includes = [
        "dlpack",
        "nanobind/ext/robin_map/include",
        "nanobind/include",
        "python",
    ],
    textual_hdrs = glob([
        "dlpack/**",
        "nanobind/**/*.cpp",
        "nanobind/**/*.h",
        "python/**",
    ]),
)
