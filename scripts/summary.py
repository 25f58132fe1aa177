"""Ends a run of `scripts/test`: its slowest tests, what it skipped, and what failed.

The folder that it is given has a JUnit file for each run of tests. It also has the files `skipped`
and `failed`, with a line for each check that the script left out, and for each command that failed.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

SLOWEST = 15


@dataclass
class Test:
    #: The run that it was in, and its file or program.
    place: str
    name: str
    seconds: float
    has_failed: bool
    why_skipped: str | None


def tests_in(report: Path) -> Iterator[Test]:
    for case in ElementTree.parse(report).iter("testcase"):
        file = case.get("classname", "").removeprefix("python.tests.")
        skipped = case.find("skipped")
        why_skipped = None if skipped is None else skipped.get("message", "")
        if skipped is not None and not file:
            # pytest has skipped a whole file, and gives its path, its line and the reason.
            why_skipped = ast.literal_eval(skipped.text or "")[2].removeprefix("Skipped: ")
        yield Test(
            place=f"{report.stem}: {file}",
            name=case.get("name", "").removeprefix("python.tests."),
            seconds=float(case.get("time", 0)),
            has_failed=any(child.tag in ("failure", "error") for child in case),
            why_skipped=why_skipped,
        )


def by_reason(skipped: list[Test]) -> Iterator[str]:
    """A line for each reason in each file, since one reason may skip many cases."""
    names = defaultdict(list)
    for test in skipped:
        names[test.place, test.why_skipped].append(test.name)
    for (place, why), (first, *others) in sorted(names.items()):
        yield f"{place} {first}{f' and {len(others)} more' if others else ''}: {why}"


def show(heading: str, lines: Iterable[str]) -> None:
    print(f"\n{heading}:", *(list(lines) or ["nothing"]), sep="\n  ")


def main(folder: Path) -> int:
    tests = [test for report in sorted(folder.glob("*.xml")) for test in tests_in(report)]
    skipped = [test for test in tests if test.why_skipped is not None]
    failed = [test for test in tests if test.has_failed]
    left_out = (folder / "skipped").read_text().splitlines()
    failed_commands = (folder / "failed").read_text().splitlines()

    slowest = sorted(tests, key=lambda test: test.seconds, reverse=True)[:SLOWEST]
    show("Slowest", (f"{test.seconds:5.1f} s  {test.place} {test.name}" for test in slowest))
    show("Skipped", [*left_out, *by_reason(skipped)])
    show("Failed", [*(f"{test.place} {test.name}" for test in failed), *failed_commands])
    passed = len(tests) - len(skipped) - len(failed)
    failures = len(failed) or len(failed_commands)
    print(f"\n{passed} passed, {failures} failed, {len(skipped) + len(left_out)} skipped")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
