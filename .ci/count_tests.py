"""Prints how many test cases passed, failed and were skipped, from a Bazel build event file."""

import json
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    skipped = case.find("skipped") is not None or case.get("status") == "notrun"
    return "skipped" if skipped else "passed"


def count(events: Path) -> Counter[str]:
    total: Counter[str] = Counter()
    for line in events.read_text().splitlines():
        result = json.loads(line).get("testResult")
        if result is None:
            continue
        cases: Counter[str] = Counter()
        for output in result.get("testActionOutput", []):
            if output["name"] == "test.xml":
                report = ElementTree.parse(unquote(urlparse(output["uri"]).path))
                cases.update(outcome(case) for case in report.iter("testcase"))
        # A sanitizer can fail a program after all of its cases have passed.
        if result["status"] != "PASSED":
            cases["failed"] = max(cases["failed"], 1)
        total += cases
    return total


if __name__ == "__main__":
    counts = count(Path(sys.argv[1]))
    print(counts["passed"], counts["failed"], counts["skipped"])
