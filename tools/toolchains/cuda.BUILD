load("@mori//tools/toolchains:prefix.bzl", "conda_prefix")
load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

conda_prefix(
    name = "prefix",
    path = "%{prefix}",
)

cc_library(
    name = "driver_header",
    hdrs = ["include/cuda.h"],
    includes = ["include"],
)
