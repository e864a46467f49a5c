"""scripts/check_layers.py, on a small tree that is sound and then with each kind of fault."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_layers.py"


def defining(namespace, line):
    return f"namespace {namespace} {{\n{line}\n}}  // namespace {namespace}\n".replace("  {", " {")


SOUND = {
    "docs/architecture.md": "| `top/` | |\n| `low/` | |\n",
    "include/lib/lib.h": "#include <vector>\n" + defining("lib", "class Model {};"),
    "src/top/top.h": '#include "low/a/a.h"\n#include "lib/lib.h"\n' + defining("lib", "class Model;"),
    "src/low/a/a.h": '#include "low/b/b.h"\n' + defining("lib::inner", "struct Model {};"),
    "src/low/a/a.cc": defining("", "struct Local {};"),
    "src/low/b/b.h": "",
    "src/low/b/b.cc": defining("", "struct Local {};"),
    "cli/main.cc": '#include "lib/lib.h"\n',
}


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({}, ""),
        ({"src/low/c.cc": '#include "top/top.h"'}, "src/low/c.cc includes src/top/top.h, of a higher layer"),
        ({"src/low/b/b.cc": '#include "low/a/a.h"'}, "folders include each other"),
        ({"src/new/new.h": ""}, "src/new/new.h is in no layer"),
        ({"cli/main.cc": "#include <top/top.h>"}, "cli/main.cc includes src/top/top.h, which is private"),
        ({"examples/x.cc": '#include "../src/top/top.h"'}, "examples/x.cc includes src/top/top.h"),
        ({"include/lib/x.h": '#include "low/b/b.h"'}, "include/lib/x.h includes src/low/b/b.h"),
        ({"src/low/b/b.h": defining("lib", "struct Model final : Base {};")}, "defines lib::Model, as"),
    ],
)
def test_each_fault_is_named(tmp_path, files, fault):
    for name, text in (SOUND | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True, check=False)
    assert fault in done.stderr
    assert done.returncode == len(done.stderr.splitlines()) == bool(fault)
