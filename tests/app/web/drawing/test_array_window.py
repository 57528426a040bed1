import numpy as np
import pytest

from treevault.transfer.reader import Reader
from treevault_app.web.drawing.array_window import window
from treevault_schemas.runs.refs import Ref


@pytest.mark.parametrize(
    ("text", "shown"),
    [("0:2,0:2,0:2", 8), ("1,2", 40), ("::-1,1,::20", 6), (":", 32 * 16), ("", 30), ("1,1,1", 1)],
)
def test_a_window_holds_numpys_values_at_the_slice_that_it_names(local, text, shown):
    array = np.arange(3 * 40 * 40).reshape(3, 40, 40)
    local.save("r", array)
    with Reader(local.store, Ref("r")) as reader:
        found = window(reader, reader.content.tree, text)
    cells = [int(cell) for _, row in found.rows for cell in row]
    assert cells == np.ravel(eval(f"array[{found.slice}]")).tolist()
    assert (found.shown, len(cells)) == (shown, shown)
    assert found.selected == np.size(eval(f"array[{text or ':'}]"))
