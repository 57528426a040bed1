from concurrent.futures import ThreadPoolExecutor

import treevault
from tests.app.server.services import ADMIN, READER
from tests.servers import Server
from tests.storage.places import save
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import every_item


def test_one_action_is_one_event(vault):
    for step in (3, 1, 2):
        vault.save("r", step, step=step, tags=[f"t{step}"])
    start = len(vault.history())
    vault.rollback("r@1", force=True), vault.undelete("r")
    vault.delete_run("r", force=True), vault.undelete("r")
    assert [(event.kind, event.steps) for event in vault.history("r")[start:]] == [
        *[("deleted", [2, 3]), ("restored", [2, 3])],
        *[("deleted", [1, 2, 3]), ("restored", [1, 2, 3])],
    ]


def test_the_history_keeps_the_labels_that_were_overwritten(vault):
    vault.save("r", 1, step=0, metrics={"loss": 2.0, "acc": 0.5}, meta={"note": ["first"]})
    vault.label("r", metrics={"acc": None, "new": 1}, meta={"note": "second"})
    vault.save("r", 1, step=0, metrics={"loss": 3.0})
    assert [
        (event.details["lost_metrics"], event.details["lost_meta"])
        for event in vault.history(kind="labelled")
    ] == [({"acc": 0.5}, {"note": ["first"]}), ({"loss": 2.0}, {})]


def test_the_history_is_filtered_and_read_from_either_end(directory):
    repository = directory.open()
    save(repository, "r", {"w": b"w"}, tags=[f"t{n}" for n in range(150)])
    repository.acting(actor="ana").tag(Ref("r"), "prod")
    repository.acting(actor="bo").delete_run("r", force=True)
    backwards = every_item(lambda after: repository.events("r", after, 70, newest_first=True))
    assert backwards[::-1] == repository.events().items and len(backwards) == 153
    assert [e.details["tag"] for e in repository.events(kind="tagged", actor="ana").items] == [
        "prod"
    ]
    assert repository.events(kind="saved", actor="ana").items == []
    assert repository.trash()[0].actor == "bo"


def test_the_events_of_a_save_grow_in_step_with_its_tags(local):
    def size(tags):
        metrics = {f"metric {n}": 1.0 for n in range(100)}
        local.save(f"r{tags}", 0, metrics=metrics, tags=[f"tag-{n:03}" for n in range(tags)])
        return len(str(list(map(encode, local.history(f"r{tags}")))))

    assert size(400) < 4 * size(100) < 200_000


def test_only_those_who_may_see_a_project_find_its_name_in_the_history(tmp_path):
    with (
        Server(tmp_path, token=ADMIN, read_token=READER) as server,
        treevault.open(server.url, ADMIN) as admin,
        treevault.open(server.url, READER) as reader,
        ThreadPoolExecutor() as pool,
    ):
        waiting = [pool.submit(each.store.news, None, 0, 20) for each in (admin, reader)]
        admin.store.ask("POST", "/v1/projects", {"name": "merger"})
        admin.save("r", 1)
        assert ["merger" in repr(each.result()) for each in waiting] == [True, False]
        assert ["merger" in repr(each.history()) for each in (admin, reader)] == [True, False]
        server.kill()
