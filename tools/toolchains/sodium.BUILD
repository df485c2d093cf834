load("@rules_cc//cc:defs.bzl", "cc_library")

# Its symbols are hidden, so that they do not meet those of another libsodium in the process.
cc_library(
    name = "sodium",
    srcs = ["libsodium.a"],
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    linkopts = ["-Wl,--exclude-libs,libsodium.a"],
    visibility = ["//visibility:public"],
)
