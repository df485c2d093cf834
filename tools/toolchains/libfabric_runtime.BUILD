load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

# The libraries that it needs are beside the file that this links to.
exports_files(["libfabric.so.1"])

cc_library(
    name = "path",
    defines = ['MORI_LIBFABRIC_PATH=\\"%{prefix}/lib/libfabric.so.1\\"'],
)
