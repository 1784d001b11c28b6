import re
import shutil

import pytest

from tests.sources.writers import tar, write
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_runs(name, jpegs, jpeg_database, tmp_path, monkeypatch):
    if "torch" in EXAMPLES[name]:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    for database in ("train_lmdb", "imagenet_train_lmdb"):
        shutil.copytree(jpeg_database, database)
    for number, data in enumerate(jpegs):
        for split in ("train", "val"):
            write(tmp_path / f"photos/{split}/{number % 3}/{number}.jpg", data)
    members = [
        (f"{n}.{k}", v)
        for n in range(8)
        for k, v in (("jpg", jpegs[n]), ("cls", b"1"), ("txt", b"a cat"))
    ]
    for number in range(2):
        write(tmp_path / f"shards/train-{number}.tar", tar(members))
    exec(EXAMPLES[name], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
