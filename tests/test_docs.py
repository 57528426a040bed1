"""The docs fail when they are stale: `python` and `bash` blocks are run, `py` and `sh` ones not."""

import os
import re
import sys
from pathlib import Path

import pytest

import treevault
from tests.forks import JAX, NUMPY, TORCH
from tests.servers import Server

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```$", re.M | re.S)


def program(page, address):
    """One Python program, which runs the shell blocks in their turn."""
    blocks = BLOCK.findall(page.read_text().replace("127.0.0.1:8700", address))
    shell = "import subprocess; subprocess.run(['bash', '-eo', 'pipefail', '-c', {!r}], check=True)"
    return "\n".join(
        code if language == "python" else shell.format(code) for language, code in blocks
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    with Server(tmp_path / "served") as server:
        (folder := tmp_path / "user").mkdir()
        code = program(page, server.url.removeprefix("http://"))
        (folder / "page.py").write_text(code)
        python = TORCH if "import torch" in code else JAX if "import jax" in code else NUMPY
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        python.run("page.py", cwd=folder, env=os.environ | {"PATH": path})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()
    ] == []


def test_every_public_name_is_in_the_python_page():
    text = (ROOT / "docs" / "python.md").read_text()
    names = [*treevault.__all__, *(name for name in dir(treevault.Vault) if name[0] != "_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
