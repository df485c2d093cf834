#!/usr/bin/env bash
# Makes local modules in place of those of Bazel's central registry, and prints the .bazelrc lines that use them.
# `platforms` is Bazel's own copy, `abseil-cpp` is prebuilt, and the rule sets are mori's stand-ins.
# Usage: offline_modules.sh DIRECTORY ABSEIL_PREFIX
set -euo pipefail
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
modules=$1 abseil=$2

# Usage: module NAME [LINE_OF_MODULE.BAZEL...]
module() {
  mkdir -p "$modules/$1"
  printf '%s\n' "module(name = \"$1\")" "${@:2}" >"$modules/$1/MODULE.bazel"
  echo "common --override_module=$1=$modules/$1"
}

# Has a WORKSPACE write out the stand-ins and `platforms`.
copy_from_workspace() {
  local name names=(platforms rules_cc rules_license rules_shell)
  mkdir -p "$modules/workspace"
  cd "$modules/workspace"
  cat >WORKSPACE <<END
local_repository(name = "mori", path = "$checkout")
load("@mori//tools/toolchains:offline_rules.bzl", "offline_rules")
offline_rules()
END
  "$checkout/tools/bazel" --batch --output_base="$modules/output" query --noenable_bzlmod \
    --experimental_repository_disable_download "set($(printf '@%s//:* ' "${names[@]}"))" >/dev/null
  for name in "${names[@]}"; do cp -rL "$modules/output/external/$name" "$modules"; done
}

# Gives a prebuilt abseil the names of the real module's targets: one for each header.
abseil_module() {
  local package header
  module abseil-cpp
  cd "$modules/abseil-cpp"
  ln -s "$abseil/include" include
  cat >BUILD.bazel <<END
cc_library(
    name = "prebuilt",
    hdrs = glob(["include/absl/**"]),
    includes = ["include"],
    linkopts = [$(printf '"%s", ' "$abseil"/lib/libabsl_*.so) "-Wl,-rpath,$abseil/lib"],
    visibility = ["//:__subpackages__"],
)
END
  for package in "$abseil"/include/absl/*; do
    mkdir -p "absl/${package##*/}"
    for header in "$package" "$package"/*.h core_headers; do basename "$header" .h; done | sort -u |
      sed 's|.*|alias(name = "&", actual = "//:prebuilt", visibility = ["//visibility:public"])|' \
        >"absl/${package##*/}/BUILD.bazel"
  done
}

copy_from_workspace
mkdir "$modules/empty_registry"
echo "common --registry=file://$modules/empty_registry --lockfile_mode=off"
# Bazel 7 would add a default WORKSPACE, which downloads rule sets.
echo "common --noenable_workspace"
module platforms 'bazel_dep(name = "rules_license")' \
  'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")'
module rules_license
module rules_shell
# The real rules_cc registers the machine's compiler. This one's toolchain fails any build that picks it.
module rules_cc 'register_toolchains("//:machine")'
cat >"$modules/rules_cc/BUILD.bazel" <<END
toolchain(name = "machine", toolchain = ":wrong_compiler", toolchain_type = "@bazel_tools//tools/cpp:toolchain_type")
END
# Bazel itself depends on these, though a C++ build reads nothing of them.
for name in apple_support buildozer protobuf rules_java rules_proto rules_python zlib; do module "$name"; done
abseil_module
