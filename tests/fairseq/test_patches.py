import re
from pathlib import Path

from tests.patches import patched_by

ROOT = Path(__file__).parents[2]


def test_the_page_lists_what_the_fairseq_adapter_patches(fairseq):
    table = (ROOT / "docs/patches.md").read_text("utf-8").split("| In `fairseq.` |")[1]
    listed = set()
    for row in table.split("\n\n")[0].splitlines()[2:]:
        owners, names = (re.findall("`(.+?)`", cell) for cell in row.split("|")[1:3])
        listed |= {f"fairseq.{owner}.{name}" for owner in owners for name in names}
    assert patched_by("fairseq", "moe_integrations.fairseq") == listed
