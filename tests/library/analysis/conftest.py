import pytest

import treevault
from treevault.analysis import batches


@pytest.fixture
def local(tmp_path):
    with treevault.open(tmp_path / "vault") as opened:
        yield opened


@pytest.fixture
def tiny_batches(monkeypatch):
    """So that arrays of a few elements share batches, and are cut across them."""
    monkeypatch.setattr(batches, "_BATCH_BYTES", 48)


@pytest.fixture
def reads(local, monkeypatch):
    """The spans that `local` fetches for its readers."""
    spans, read = [], local.store.fetch

    def recording(wanted):
        spans.extend(span for span, _ in wanted)
        return read(wanted)

    monkeypatch.setattr(local.store, "fetch", recording)
    return spans
