import pytest

from tests.library.formats.shelf import Shelf


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    shelf = Shelf(tmp_path_factory.mktemp("formats") / "repository")
    yield shelf
    shelf.repository.close()
