import pytest

pytest.importorskip("transformers", "5.27")
