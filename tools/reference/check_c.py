"""Fails if a function, type, constant or field of a C header has no entry in Doxygen's pages."""

import argparse
import re
import sys
from pathlib import Path
from xml.etree import ElementTree


def declared(header: Path) -> set[str]:
    """The header's names, where a field is `struct.field`."""
    code = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL)
    names = set(re.findall(r"\b(?:mori|MORI)_\w*[^\W_]\b", code))
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code, re.DOTALL):
        names |= {f"{struct}.{field}" for field in re.findall(r"(\w+)(?:\[\d+\])?;", body)}
    return names


def listed(tag_file: Path) -> set[str]:
    """The names that Doxygen has documented, spelled as by `declared`."""
    names = set()
    for compound in ElementTree.parse(tag_file).iter("compound"):
        name = compound.findtext("name", "")
        prefix = f"{name}." if compound.get("kind") == "struct" else ""
        names.add(name)
        names |= {prefix + member.findtext("name", "") for member in compound.iter("member")}
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag_file", type=Path)
    parser.add_argument("header", type=Path)
    args = parser.parse_args()
    if missing := declared(args.header) - listed(args.tag_file):
        sys.exit(f"mori: the C reference lacks {', '.join(sorted(missing))}")


if __name__ == "__main__":
    main()
