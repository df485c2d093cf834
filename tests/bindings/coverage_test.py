"""Python and Rust reach every function, constant and struct field of capi/mori.h.

The test reads the bindings' sources, without their comments and strings. For Rust that is the safe
crate without its unit tests, since the generated mori-sys has everything. A binding reaches:

- a function or a constant if it names it;
- a field of an argument struct if it gives that a value other than zero or null: in a literal that
  names the struct, or through a variable that is declared with the struct's type;
- a field of a result struct also by reading a field of that name, in a file that names the struct.

The extension's functions must in turn be used by the Python package.
"""

import ast
import re
import unittest
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Only for what has no meaning in a language, with the reason.
_STREAMS = "Streams are PyTorch's: a call goes on its current one."
_GRAPHS = "Graphs are PyTorch's: torch.cuda.graph captures mori's calls."
PYTHON_EXEMPTIONS = {
    "MORI_LAYOUT_VERSION": "It describes the headers of a user's kernel, so the user passes it.",
    "mori_copy": "Memory is an array of NumPy or PyTorch, which copy it themselves.",
    "mori_graph_capture": _GRAPHS,
    "mori_graph_destroy": _GRAPHS,
    "mori_graph_launch": _GRAPHS,
    "mori_moe_slot_bytes": "It is mori_moe_slot_bytes_on_nodes() with its default argument.",
    "mori_stream_create": _STREAMS,
    "mori_stream_destroy": _STREAMS,
    "mori_synchronize": _STREAMS,
}
RUST_EXEMPTIONS = {}

COMMENT_OR_STRING = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.S)
NO_VALUE = re.compile(r"0U?|nullptr|\{\}|(std::)?ptr::null(_mut)?\(\)|\w+::default\(\)")


def code_of(source):
    """C, C++ or Rust without its comments, and with empty strings."""
    return COMMENT_OR_STRING.sub(lambda found: " " if found[0][0] == "/" else '""', source)


def items_between_braces(code, start):
    """Splits the text in the braces at `start` by its outer commas. Also gives where that ends."""
    items, depth, begin = [], 0, start + 1
    for at in range(start, len(code)):
        depth += (code[at] in "{([") - (code[at] in "})]")
        if depth == 0 or (depth == 1 and code[at] == ","):
            items.append(code[begin:at].strip())
            begin = at + 1
        if depth == 0:
            return items, begin
    raise ValueError(f"a brace is never closed: {code[start : start + 80]}")


class Header:
    def __init__(self, source):
        code = code_of(source)
        self.functions = set(re.findall(r"^[\w* ]+ (mori_\w+)\(", code, re.M))
        # The macros that are left out have no number: the include guard and MORI_VERSION.
        numbers = re.findall(r"^#define (MORI_\w+) [(\w*)]*?(-?\d+)\)? *$", code, re.M)
        self.constants = {name: int(value) for name, value in numbers}
        self.structs = {
            name: set(re.findall(r"(\w+)(?:\[\d+\])?;", body)) - {"struct_size", "reserved"}
            for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code, re.S)
        }
        # A result is a struct that the library fills through a pointer, or gives to a callback.
        # Options that it can also report back still count as arguments.
        self.results = {
            name
            for name in self.structs
            if re.search(rf"((?<!const )|\(void\* user, const )\b{name}\*", code)
            and not name.endswith("_options")
        }

    def unreached(self, files, names=()):
        """What neither the C++ or Rust `files` nor `names` reach. A field is `struct.field`."""
        codes = [code_of(source) for source in files]
        missing = self.functions | self.constants.keys()
        missing -= {*names, *re.findall(r"\w+", "\n".join(codes))}
        for struct, fields in self.structs.items():
            reached = {field for code in codes for field in fields_set(struct, code)}
            if struct in self.results:
                reached |= {field for code in codes for field in fields_read(struct, code)}
            missing |= {f"{struct}.{field}" for field in fields - reached}
        return missing


def fields_set(struct, code):
    """Yields the fields of `struct` that `code` gives a value."""
    for literal in re.finditer(rf"(?<!-> )(?<!-> sys::)\b{struct}(?: \w+)? ?\{{", code):
        for item in items_between_braces(code, literal.end() - 1)[0]:
            # `.field = value` in C++, and `field: value` or `field` in Rust.
            found = re.fullmatch(r"\.(\w+) =\s*(.*)|(\w+)(?::\s+(.*))?", item, re.S)
            if found and not NO_VALUE.fullmatch(found[2] or found[4] or ""):
                yield found[1] or found[3].removesuffix("_")  # Rust spells `type` as `type_`
    declaration = rf"\b{struct}[&*]? (\w+)|let mut (\w+)(?::| =) [\w!(:]*\b{struct}\b"
    for in_cc, in_rust in re.findall(declaration, code):
        for field, value in re.findall(rf"\b{in_cc or in_rust}\.(\w+) \|?= ([^;]*)", code):
            if not NO_VALUE.fullmatch(value):
                yield field
    if re.search(rf"struct \w+(<.*>)?\(.*sys::{struct}\b", code):  # a tuple struct that wraps it
        yield from re.findall(r"\.0\.(\w+)(?=(?:, [\w.]+)*\)? \|?= )", code)
    yield from re.findall(rf"&{struct}::(\w+)", code)  # a pointer to a member


def fields_read(struct, code):
    """The names of the fields that `code` reads, if it names `struct`. Method calls are not."""
    return (
        re.findall(r"(?:\.|->)(\w+)\b(?!\(| = )", code) if re.search(rf"\b{struct}\b", code) else []
    )


def without_unit_tests(source):
    code = code_of(source)
    while module := re.search(r"#\[cfg\(test\)\][^{;]*\{", code):
        code = code[: module.start()] + code[items_between_braces(code, module.end() - 1)[1] :]
    return code


def attributes_used(sources):
    """The names after a dot in Python code. A constant's definition is no such use."""
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def read(folder, *patterns):
    return [path.read_text() for pattern in patterns for path in (ROOT / folder).glob(pattern)]


class BindingsTest(unittest.TestCase):
    def setUp(self):
        self.source = (ROOT / "capi/mori.h").read_text()
        self.header = Header(self.source)
        self.extension = read("bindings/python/native", "*.cc", "*.h")
        self.attributes = attributes_used(read("bindings/python/mori", "**/*.py"))

    def check(self, unreached, exemptions):
        gaps, needless = unreached - exemptions.keys(), exemptions.keys() - unreached
        self.assertEqual(gaps, set(), "the binding does not reach these")
        self.assertEqual(needless, set(), "these exemptions are no longer needed")

    def test_the_whole_header_is_understood(self):
        code = code_of(self.source)
        self.assertEqual(self.header.functions, set(re.findall(r"\b(mori_\w+)\(", code)))
        macros = set(re.findall(r"#define (\w+)", code)) - {"MORI_H_", "MORI_VERSION"}
        self.assertEqual(self.header.constants.keys(), macros)
        self.assertEqual(len(self.header.structs), len(re.findall(r"\bstruct\b[\w\s]*\{", code)))

    def test_python_reaches_everything(self):
        self.check(self.header.unreached(self.extension, self.attributes), PYTHON_EXEMPTIONS)

    def test_the_package_uses_all_of_the_extension(self):
        definition = r'(?:\.def\w*\(|Define<[\w:]+>\(\w+, )\s*"([a-z]\w*)"'
        defined = set(re.findall(definition, "\n".join(self.extension)))
        self.assertLessEqual({"all_reduce", "from_env", "top_k"}, defined)
        used = self.attributes | attributes_used(read("bindings/python/deepep", "deep_ep/*.py"))
        self.assertEqual(defined - used, set())

    def test_the_constants_of_python_have_the_values_of_the_header(self):
        module = ast.parse((ROOT / "bindings/python/mori/_constants.py").read_text())
        ours = {line.targets[0].id: ast.literal_eval(line.value) for line in module.body[1:]}
        self.assertEqual(ours, {name: self.header.constants[name] for name in ours})

    def test_rust_reaches_everything(self):
        files = map(without_unit_tests, read("bindings/rust/mori/src", "**/*.rs"))
        self.check(self.header.unreached(files), RUST_EXEMPTIONS)


class GapsAreFoundTest(unittest.TestCase):
    HEADER = Header("""
#define MORI_FAST 1 /* a flag */
typedef struct mori_options { uint64_t struct_size; int32_t depth; } mori_options;
typedef struct mori_info { uint64_t struct_size; char name[8]; } mori_info;
mori_status mori_open(const mori_options* options, mori_info* info);
""")
    ALL = {"MORI_FAST", "mori_open", "mori_options.depth", "mori_info.name"}

    def test_uses_count(self):
        for source, reached in [
            ("mori_open(MORI_FAST);", {"mori_open", "MORI_FAST"}),
            ("const mori_options options{.depth = f(1, 2)};", {"mori_options.depth"}),
            ("mori_options options{}; options.depth = depth;", {"mori_options.depth"}),
            ("sized!(mori_options { depth: self.depth })", {"mori_options.depth"}),
            ("sys::mori_options { depth, ..Default::default() }", {"mori_options.depth"}),
            ("struct Own(sys::mori_options); self.0.depth = depth;", {"mori_options.depth"}),
            ("mori_info info; return info.name;", {"mori_info.name"}),
        ]:
            with self.subTest(source):
                self.assertEqual(self.HEADER.unreached([source]), self.ALL - reached)

    def test_mentions_do_not_count(self):
        for source in [
            '// mori_open\n/* MORI_FAST */ f("mori_open");',
            "mori_open_later(MORI_FASTER);",
            "mori_options options{.depth = 0}; Other other{.depth = 1}; other.depth = 2;",
            "sized!(mori_options { depth: 0 }); Other { depth: 1 }",
            "mori_info info; return other.name();",
            "return other.name;",
            "struct Own(sys::mori_options); return self.0.depth;",
            without_unit_tests("#[cfg(test)]\nmod tests { fn f() { mori_open(); } }"),
        ]:
            with self.subTest(source):
                self.assertEqual(self.HEADER.unreached([source]), self.ALL)
        self.assertEqual(attributes_used(['"c.MORI_FAST"\nMORI_FAST = 1  # c.MORI_FAST']), set())


if __name__ == "__main__":
    unittest.main()
