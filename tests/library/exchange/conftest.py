import pytest

import treevault


@pytest.fixture
def local(tmp_path):
    with treevault.open(tmp_path / "local") as vault:
        yield vault
