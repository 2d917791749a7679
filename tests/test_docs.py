"""The Python blocks in the README and in docs/ run."""

import re
from pathlib import Path

import pytest
import torch
from stack_harness import ONE_WORKER

ROOT = Path(__file__).parent.parent


def blocks_of(page):
    """Those that need no GPU."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in blocks if "torch.cuda." not in block]


PAGES = [
    pytest.param(page, id=page.name, marks=[ONE_WORKER] if page.stem == "integrations" else [])
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if blocks_of(page)
]


@pytest.mark.parametrize("page", PAGES)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    """Each page's blocks run in order, with a model and a batch at hand."""
    monkeypatch.chdir(tmp_path)  # The trainers write logs and checkpoints.
    model = torch.nn.Linear(4, 3)
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    names = {"model": model, "x": x, "y": y, "loader": [(x, y)] * 2, "micro_batches": [(x, y)] * 2}
    names["loss_fn"] = torch.nn.functional.cross_entropy
    exec("import torch\nimport torch_optim_cuda as toc", names)
    for block in blocks_of(page):
        exec(block, names)
    assert all(param.isfinite().all() for param in model.parameters())
