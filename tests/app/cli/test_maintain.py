from pathlib import Path

from tests.damage import flip_a_bit


def test_verify_names_the_damage_and_fails(cli, filled):
    assert "no damage" in cli("verify").out
    flip_a_bit(filled, Path("checkpoints"), "gpt2@20", "['model']['w']")
    assert cli("verify", "--quick").code == 5
    result = cli("verify")
    assert result.code == 5 and "gpt2@20" in result.out and "  ['model']['w']" in result.out


def test_gc_says_what_it_freed(cli, filled):
    assert cli("gc", "--json").json == {"blobs": 0, "nbytes": 0}
    assert cli("gc").out == "Freed 0 bytes in 0 packs\n"


def test_recover_writes_a_lost_marker_again(cli, filled):
    before = cli("ls", "gpt2").words
    filled.close()
    Path("checkpoints/treevault.json").unlink()
    lost = cli("ls")
    assert lost.code == 9 and "recover" in lost.err
    assert cli("recover").out == "Recovered 3 checkpoints, 1 run, 1 tag\n"
    assert cli("ls", "gpt2").words == before
