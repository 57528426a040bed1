import numpy as np

import treevault
from benchmarks.link import Link
from treevault.client.copies import CopiesByRun
from treevault_schemas.chunks.chunk import Piece, chunk_hash
from treevault_schemas.limits import MiB


def test_a_synchronous_save_uploads_patches_once_a_copy_is_seen_to_pay(server):
    weights, sent = np.random.default_rng(0).integers(0, 256, MiB, np.uint8), []
    with Link(server.port) as link, treevault.open(link.url) as vault:
        for step in range(4):
            before = link.up.bytes
            vault.save("run", weights)
            sent.append(link.up.bytes - before)
            assert np.array_equal(vault.load("run"), weights)
            vault.save(f"notes-{step}", "small")
            weights[step] += 1
    assert min(sent[:2]) > MiB and max(sent[2:]) < MiB / 100


def test_no_patch_is_made_from_an_array_that_changed_after_it_was_hashed():
    def piece():
        return Piece(array.data, slot="w", volatile=True, hash=chunk_hash(array.data))

    array, runs = np.zeros(MiB, np.uint8), CopiesByRun()
    for step in range(2):
        array[step] = 1
        runs.for_save("run").keep(base := piece())
    array[2] = 1
    copies, hashed = runs.for_save("run"), piece()
    assert copies.patch(hashed, base.hash)
    array[3] = 1
    assert copies.patch(hashed, base.hash) is None
