"""The manual's examples run, and what it says of options, links and paths is so. See CONTRIBUTING.md."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from manual_support import PAGES, ROOT, anchors, blocks, links, make_reader_folder, prose

import bitwright

RUNNABLE = {"sh", "console", "python", "toml"}
ONLY_SHOWN = {"", "text", "cpp", "cmake"}
DECIMAL = re.compile(r"(\d+\.\d+)")
INSTALLS = re.compile(r"\b(sudo|apt-get|install|venv)\b")
OPTION = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")


def name_of(page):
    return str(page.relative_to(ROOT))


def needs_pytorch(block):
    return (block.needs or "").startswith("PyTorch")


def assert_output_is_as_shown(printed, shown):
    """The same words and whole numbers. Decimals may be off by 3 in the last digit, or below 0.1 by 10%."""
    printed, shown = (DECIMAL.split(" ".join(text.split())) for text in (printed, shown))
    assert printed[::2] == shown[::2]
    for found, wanted in zip(printed[1::2], shown[1::2], strict=True):
        last_digit = 10.0 ** -len(wanted.partition(".")[2])
        share = 0.1 if float(wanted) < 0.1 else 0  # the greatest error is that of a single value
        assert float(found) == pytest.approx(float(wanted), abs=3.5 * last_digit, rel=share)


class Reader:
    """Follows one page, in the current folder."""

    def __init__(self, page):
        self.page = page
        self.variables = {"__name__": "__main__"}

    def shell(self, script):
        assert not INSTALLS.search(script), f"a block that installs must start with '# Needs':\n{script}"
        done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def sh(self, block):
        self.shell(block.text)

    def console(self, block):
        command, _, shown = block.text.removeprefix("$ ").partition("\n")
        assert_output_is_as_shown(self.shell(command), shown)

    def python(self, block):
        exec(compile("\n" * block.line + block.text, self.page, "exec"), self.variables)

    def toml(self, block):
        named = re.match(r"# (\w+\.toml)\n", block.text)
        path = Path(named[1] if named else "unnamed.toml")
        path.write_text(block.text)
        if named:
            later = [each for each in blocks(self.page) if each.line > block.line and not each.needs]
            assert any(path.name in each.text for each in later), f"no later block uses {path}"
        else:
            report = bitwright.quantize("transformer.onnx", "planned.onnx", plan=path, calib="text")
            assert any(layer.rule.startswith(path.name) for layer in report.layers) or "include" in block.text


def pages_to_follow():
    for page in PAGES:
        runnable = [block for block in blocks(page) if block.language in RUNNABLE]
        if any(not block.needs for block in runnable):
            yield pytest.param(page, False, id=name_of(page))
        if any(needs_pytorch(block) for block in runnable):
            yield pytest.param(page, True, id=f"{name_of(page)}-pytorch", marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("page", "with_pytorch"), list(pages_to_follow()))
def test_the_examples_run(page, with_pytorch, executable, tmp_path, monkeypatch):
    make_reader_folder(tmp_path, executable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "build"), prepend=os.pathsep)
    reader = Reader(page)
    for block in blocks(page):
        if block.language in RUNNABLE and (not block.needs or (with_pytorch and needs_pytorch(block))):
            getattr(reader, block.language)(block)


def test_no_block_escapes_by_its_language():
    assert {block.language for page in PAGES for block in blocks(page)} <= RUNNABLE | ONLY_SHOWN


def test_the_readme_shows_the_demos_first_command():
    (shown,) = (block for block in blocks(ROOT / "README.md") if block.language == "console")
    demo = (ROOT / "scripts/demo.sh").read_text().replace("$digits", "examples/digits")
    assert shown.text.splitlines()[0] == "$ " + re.findall(r"^show (.*)", demo, re.MULTILINE)[0]


def test_the_page_on_the_command_line_has_just_the_options_of_the_help(cli):
    general = cli("--help").stdout
    subcommands = re.findall(r"^  (\w+)  ", general.partition("Subcommands:")[2], re.MULTILINE)
    page = (ROOT / "docs/cli.md").read_text()
    assert set(re.findall(r"^bitwright (\w+)", page, re.MULTILINE)) == set(subcommands)
    helps = general + "".join(cli(subcommand, "--help").stdout for subcommand in subcommands)
    assert set(OPTION.findall(page)) == set(OPTION.findall(helps))


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {link}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / link.partition("#")[0] for link in links(readme)}


def test_the_paths_that_pages_name_exist():
    path = re.compile(r"`((?:bench|cli|examples|include|scripts|src|tests)/[\w./-]*)[` ]")
    named = [(name_of(page), found) for page in PAGES for found in path.findall(prose(page))]
    assert [(page, found) for page, found in named if not (ROOT / found).exists()] == []
