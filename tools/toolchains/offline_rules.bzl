"""Stand-ins for the rule sets that Bazel 7 would otherwise download for every WORKSPACE.

Bazel's own packages load a few names from them. Each stand-in forwards to a native rule.
"""

def _forward(names):
    return "".join(["%s = native.%s\n" % (name, name) for name in names])

def _empty_macro(name):
    return "def %s(name, **_kwargs):\n    native.filegroup(name = name)\n" % name

_FILES = {
    "bazel_skylib": {"bzl_library.bzl": _empty_macro("bzl_library")},
    "remote_coverage_tools": {
        "BUILD.bazel": """[filegroup(name = name, visibility = ["//visibility:public"])
for name in ["coverage_report_generator", "lcov_merger"]]""",
    },
    "rules_cc": {
        "cc/BUILD.bazel": "",
        "cc/common/BUILD.bazel": "",
        "cc/common/cc_common.bzl": 'load(":native.bzl", "native_cc_common")\ncc_common = native_cc_common\n',
        "cc/common/cc_info.bzl": 'load(":native.bzl", "NativeCcInfo")\nCcInfo = NativeCcInfo\n',
        "cc/common/native.bzl": "NativeCcInfo = CcInfo\nnative_cc_common = cc_common\n",
        "cc/defs.bzl": _forward([
            "cc_binary",
            "cc_import",
            "cc_library",
            "cc_test",
            "cc_toolchain",
            "cc_toolchain_suite",
        ]),
    },
    "rules_license": {"rules/BUILD.bazel": "", "rules/license.bzl": _empty_macro("license")},
    "rules_python": {
        "python/BUILD.bazel": "",
        "python/defs.bzl": _forward(["py_binary", "py_library", "py_runtime", "py_test"]),
    },
    "rules_shell": {
        "shell/BUILD.bazel": "",
        "shell/sh_test.bzl": _forward(["sh_test"]),
    },
}

def _stand_in_impl(ctx):
    for path, text in ({"BUILD.bazel": ""} | ctx.attr.files).items():
        ctx.file(path, text, executable = False)

_stand_in = repository_rule(implementation = _stand_in_impl, attrs = {"files": attr.string_dict()})

# buildifier: disable=unnamed-macro
def offline_rules():
    for name, files in _FILES.items():
        if not native.existing_rule(name):
            _stand_in(name = name, files = files)
