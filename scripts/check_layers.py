#!/usr/bin/env python3
"""Checks that includes point one way, and that no class is defined twice.

The order of the layers is that of the table in docs/architecture.md. Sources are read as clang-format
leaves them: what belongs to a namespace starts in the first column, and a namespace's end is commented.
"""

from __future__ import annotations

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# These see the library as any user does.
USERS = ("cli", "examples", "python")

LAYER = re.compile(r"^\| `([\w/]+)/` \|", re.MULTILINE)
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
NAMESPACE = re.compile(r"(?:inline )?namespace ?([\w:]*) \{$")
CLASS = re.compile(
    r"(?:class|struct|union|enum(?: class)?) (?:alignas\(\w+\) |\[\[\w+\]\] )?([\w:]+)(?: final)?(?: :| \{|$)"
)


def sources(root: Path, *folders: str) -> list[Path]:
    """Relative to the root, as all paths here are."""
    files = (path for folder in folders for path in (root / folder).rglob("*"))
    return sorted(path.relative_to(root) for path in files if path.suffix in (".cc", ".h"))


def private_includes(root: Path, source: Path) -> Iterator[Path]:
    """The files in src/ that the source includes, however it spells them."""
    for name in INCLUDE.findall((root / source).read_text()):
        candidates = ((root / folder / name).resolve() for folder in (source.parent, "src"))
        found = next((path for path in candidates if path.is_file()), None)
        if found and found.is_relative_to(root / "src"):
            yield found.relative_to(root)


def leaks(root: Path) -> Iterator[str]:
    for source in sources(root, "include", *USERS):
        for header in private_includes(root, source):
            yield f"{source} includes {header}, which is private"


def upward_includes(root: Path) -> Iterator[str]:
    layers = [Path("src", name) for name in LAYER.findall((root / "docs/architecture.md").read_text())]

    def row(path: Path) -> int | None:
        """A folder that has no row of its own belongs to its parent's."""
        return next((layers.index(folder) for folder in path.parents if folder in layers), None)

    for source in sources(root, "src"):
        own = row(source)
        if own is None:
            yield f"{source} is in no layer of docs/architecture.md"
            continue
        for header in private_includes(root, source):
            other = row(header)
            if other is not None and other < own:
                yield f"{source} includes {header}, of a higher layer"


def cycles(root: Path) -> Iterator[str]:
    folders: graphlib.TopologicalSorter[Path] = graphlib.TopologicalSorter()
    for source in sources(root, "src"):
        used = {header.parent for header in private_includes(root, source)}
        folders.add(source.parent, *sorted(used - {source.parent}))
    try:
        folders.prepare()
    except graphlib.CycleError as error:
        yield "folders include each other: " + " <- ".join(map(str, error.args[1]))


def classes(text: str) -> Iterator[str]:
    """The qualified names of the classes and enums that other files could define too."""
    namespaces: list[str] = []
    for line in text.splitlines():
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (defined := CLASS.match(line)) and all(namespaces):
            yield "::".join([*namespaces, defined[1]])


def repeated_classes(root: Path) -> Iterator[str]:
    """The linker would silently give both the inline functions of one."""
    homes: dict[str, Path] = {}
    for source in sources(root, "include", "src", *USERS):
        for name in classes((root / source).read_text()):
            if homes.setdefault(name, source) != source:
                yield f"{source} defines {name}, as {homes[name]} does"


def main() -> None:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1]).resolve()
    faults = [*leaks(root), *upward_includes(root), *cycles(root), *repeated_classes(root)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
