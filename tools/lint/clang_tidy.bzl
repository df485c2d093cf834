"""Runs clang-tidy on each source as a build action, so that results are cached: --config=tidy."""

load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("//tools/toolchains:cc.bzl", "TEST_HEADERS")
load("//tools/toolchains:kernels.bzl", "GpuSourceInfo", "clang_host_flags")
load("//tools/toolchains:prefix.bzl", "PrefixInfo")

_FOR_AMD = ["tests/hip", "tests/user_kernel"]

def _tidy_prelude_impl(ctx):
    sdk = ctx.attr._sdk[PrefixInfo]
    out = ctx.actions.declare_file(ctx.label.name + ".pch")

    # A precompiled header records its files' full paths, so none of them may be in a sandbox.
    flags = clang_host_flags(sdk) + ["-isystem", sdk.path + "/include", "-fpch-instantiate-templates"]
    flags += ["-include" + name for name in TEST_HEADERS] + ["-Xclang", "-fno-pch-timestamp"]
    ctx.actions.run(
        executable = ctx.attr._tidy[PrefixInfo].path + "/bin/clang-22",
        arguments = flags + ["-x", "c++-header", sdk.path + "/include/absl/base/config.h", "-o", out.path],
        outputs = [out],
    )
    return [DefaultInfo(files = depset([out]))]

tidy_prelude = rule(
    doc = "The headers that most sources read, precompiled for clang-tidy.",
    implementation = _tidy_prelude_impl,
    attrs = {
        "_sdk": attr.label(default = "@mori_sdk//:prefix"),
        "_tidy": attr.label(default = "@mori_tidy//:prefix"),
    },
)

def _check(ctx, src, inputs, flags):
    out = ctx.actions.declare_file("%s.%s.tidy" % (ctx.label.name, src.basename))
    ctx.actions.run_shell(
        command = 'report=$("$@" 2>&1) && touch %s || { echo "$report"; exit 1; }' % out.path,
        arguments = [
            ctx.attr._tidy[PrefixInfo].path + "/bin/clang-tidy",
            "--quiet",
            "--config-file=" + ctx.file._config.path,
            src.path,
            "--",
        ] + flags,
        inputs = depset([src, ctx.file._config, ctx.file._cuda_prelude], transitive = [inputs]),
        outputs = [out],
        use_default_shell_env = True,
        mnemonic = "ClangTidy",
        progress_message = "Linting " + src.short_path,
    )
    return out

def _check_cc(target, ctx):
    own = target[CcInfo].compilation_context
    private = [dep[CcInfo].compilation_context for dep in getattr(ctx.rule.attr, "implementation_deps", [])]
    context = cc_common.merge_compilation_contexts(compilation_contexts = [own] + private) if private else own
    flags = clang_host_flags(ctx.attr._sdk[PrefixInfo])
    flags.append("-Wthread-safety")
    flags += ["-D" + define for define in context.defines.to_list() + context.local_defines.to_list()]
    flags += ["-I" + path for path in context.includes.to_list()]
    flags += ["-iquote" + path for path in context.quote_includes.to_list()]
    flags += ["-isystem" + path for path in context.system_includes.to_list()]
    srcs = [f for f in getattr(ctx.rule.files, "srcs", []) if f.is_source or f.basename.endswith(".unity.cc")]
    joined = [f for f in getattr(ctx.rule.files, "additional_compiler_inputs", []) if f.is_source]
    inputs = depset(srcs + joined + [ctx.file._prelude], transitive = [context.headers])
    flags_for = {
        "c": ["-std=c99" if flag == "-std=c++20" else flag for flag in flags],
        "cc": flags + ["-include-pch", ctx.file._prelude.path],
    }
    return [_check(ctx, src, inputs, flags_for[src.extension]) for src in srcs if src.extension in flags_for]

def _clang_tidy_impl(target, ctx):
    outs = []
    if GpuSourceInfo in target:
        # The vendors differ in their lanes alone, which the tests of AMD's code include.
        if ctx.rule.attr.vendor == "hip" and ctx.label.package not in _FOR_AMD:
            return []
        gpu = target[GpuSourceInfo]
        prelude = ["-include", ctx.file._cuda_prelude.path] if ctx.rule.attr.vendor == "cuda" else []
        outs = [_check(ctx, gpu.src, gpu.headers, gpu.clang_flags + prelude)]
    elif CcInfo in target:
        outs = _check_cc(target, ctx)
    return [OutputGroupInfo(clang_tidy = depset(outs))]

clang_tidy = aspect(
    implementation = _clang_tidy_impl,
    attrs = {
        "_config": attr.label(default = "//:.clang-tidy", allow_single_file = True),
        "_cuda_prelude": attr.label(default = ":cuda_prelude.h", allow_single_file = True),
        "_prelude": attr.label(default = ":prelude", allow_single_file = True),
        "_sdk": attr.label(default = "@mori_sdk//:prefix"),
        "_tidy": attr.label(default = "@mori_tidy//:prefix"),
    },
)
