"""Many processes on one repository, and file systems that are really full or read-only."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.storage.places import contents, hashes_of, save, steps
from tests.storage.programs import ROUNDS, TREES

ROOT = Path(__file__).parents[2]
PROGRAM = [sys.executable, "-m", "tests.storage.programs"]


def run_all(*commands):
    processes = [subprocess.Popen(list(map(str, command)), cwd=ROOT) for command in commands]
    try:
        assert [process.wait() for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


def check_work(place, workers):
    repository = place.open()
    repository.gc()
    found = contents(repository)
    assert steps(repository, "shared") == list(range(workers * ROUNDS))
    assert len({tree["by"] for tree, _ in found.values() if "by" in tree}) == workers * ROUNDS
    assert repository.verify().ok
    assert sorted(set(place.large_chunks())) == hashes_of(*(tree for tree, _ in found.values()))


@pytest.mark.slow
def test_eight_processes_share_a_directory_forked_ones_included(directory):
    where = [directory.location]
    run_all([*PROGRAM, "forking", *where, *range(7)], [*PROGRAM, "alone", *where, 7])
    check_work(directory, 8)


@pytest.mark.slow
@pytest.mark.parametrize("new_place", ["s3"], indirect=True)
def test_replicas_share_a_bucket_and_a_fork_is_refused_and_does_not_hang(new_place):
    place, other = new_place(), new_place()
    run_all(
        *([*PROGRAM, "alone", place.location, n] for n in range(2)),
        [*PROGRAM, "forking_s3", other.location],
    )
    check_work(place, 2)


def with_mount(mount, path, program):
    """In a mount namespace of its own, which ends with the program."""
    for unshare in (["unshare", "--mount"], ["unshare", "--mount", "--map-root-user"]):
        command = [*unshare, "sh", "-c", f'mount {mount} "$0" && exec "$@"', path]
        if shutil.which("unshare") and subprocess.run([*command, "true"]).returncode == 0:
            return run_all([*command, *PROGRAM, program, path])
    pytest.skip("this user cannot make a mount namespace")


def test_a_full_file_system_keeps_its_checkpoints_and_a_delete_frees_space(tmp_path):
    with_mount("-t tmpfs -o size=8m small", tmp_path, "fill")


def test_deleting_frees_space_again_and_again_though_another_program_takes_it(tmp_path):
    with_mount("-t tmpfs -o size=8m small", tmp_path, "delete_again_and_again")


def test_deleting_frees_inodes_again_and_again(tmp_path):
    with_mount("-t tmpfs -o size=8m,nr_inodes=90 small", tmp_path, "out_of_inodes")


def test_deleting_works_again_and_again_though_another_program_takes_each_inode(tmp_path):
    with_mount(
        "-t tmpfs -o size=8m,nr_inodes=200 small", tmp_path, "inodes_taken_by_another_program"
    )


def test_a_full_disk_purges_the_oldest_deletions_and_only_for_a_save_that_then_fits(tmp_path):
    with_mount("-t tmpfs -o size=8m small", tmp_path, "trash_makes_room")


def test_a_save_that_will_be_refused_purges_nothing_on_a_full_disk(tmp_path):
    with_mount("-t tmpfs -o size=8m small", tmp_path, "refused_saves_purge_nothing")


def test_a_save_that_purges_from_many_threads_succeeds(tmp_path):
    with_mount("-t tmpfs -o size=64m small", tmp_path, "many_threads_need_the_trash")


def test_a_full_disk_gets_dead_bytes_back_though_their_pack_cannot_be_rewritten(tmp_path):
    with_mount("-t tmpfs -o size=8m small", tmp_path, "dead_bytes_beside_live_ones")


def test_format_1_reads_on_a_read_only_file_system(tmp_path):
    copy = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "copy")
    with_mount('-o bind,ro "$0"', copy, "read_only_format_1")


def test_loading_from_a_read_only_file_system_works(directory):
    save(directory.open(), "r", TREES[0])
    directory.close()
    with_mount('-o bind,ro "$0"', directory.location, "read_only")
