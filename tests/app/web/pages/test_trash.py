import pytest
from playwright.sync_api import expect

from tests.app.web.conftest import act, address, steps


def test_rolling_back_and_deleting_can_be_undone(page, served, run):
    page.goto(address(run, 1))
    dialog = act(page, "Roll back…")
    expect(dialog.get_by_role("alert")).to_contain_text("is tagged 'good'; tick “Force”")
    dialog.get_by_label("Force").check()
    dialog.locator(".primary").click()
    expect(page.get_by_role("status")).to_contain_text("2 checkpoints")
    assert steps(served, run) == [0, 1]
    page.get_by_role("button", name="Undo").click()
    expect(page.locator(".tags")).to_have_text("good")

    page.goto(address(run, 0))
    act(page, "Delete…")
    expect(page.get_by_role("status")).to_have_text(f"{run}@0 went to the trash.")
    served.delete(f"{run}@3")
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)
    assert steps(served, run) == [0, 1, 2]
    page.get_by_label("This run").get_by_role("link", name="Trash").click()
    expect(page.locator("tbody td.dim").first).to_have_text(served.trash(run)[0].actor)
    act(page, f"Restore {run}@3")
    expect(page.get_by_label("Step 3 as B")).to_be_visible()


def test_a_thinned_checkpoint_is_marked_and_takes_force_to_roll_back_to(page, served):
    for step in range(2):
        served.save("thin", {"w": step, "opt": step})
    served.set_retention("thin", thin={"opt": 1})
    page.goto(address("thin"))
    expect(page.locator("tbody tr", has_text="thinned").locator("th")).to_have_text("0")
    for shown in ("compare?a=thin@0&b=thin@1", address("thin", 0)):
        page.goto(shown)
        expect(page.get_by_text("has thinned")).to_contain_text("thin@0 of ['opt']")
    dialog = act(page, "Roll back…")
    expect(dialog.get_by_role("alert")).to_contain_text("tick “Force”")
    dialog.get_by_label("Force").check()
    dialog.locator(".primary").click()
    expect(page.get_by_role("status")).to_contain_text("went to the trash")
    assert steps(served, "thin") == [0]


def test_one_step_of_a_deletion_is_restored_as_it_was_typed(page, served, run):
    served.rollback(f"{run}@0", force=True)
    page.goto(address(run))
    page.get_by_label("This run").get_by_role("link", name="Trash").click()
    dialog = act(page, "Restore 3 checkpoints", {"Step": "7"})
    expect(dialog.get_by_role("alert")).to_contain_text("does not have a step 7")
    dialog.get_by_label("Step", exact=True).fill(" 1 ")
    dialog.locator(".primary").click()
    expect(page.get_by_label("Step 1 as B")).to_be_visible()
    assert steps(served, run) == [0, 1]


@pytest.mark.parametrize(("button", "at", "left"), [("Roll back…", [2], 3), ("Delete…", [], 0)])
def test_a_dialog_removes_only_the_checkpoints_that_it_showed(page, served, button, at, left):
    run = f"growing {button}"
    for step in range(5):
        served.save(run, step)
    page.goto(address(run, *at))
    page.get_by_role("button", name=button).click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("to 4, will go")
    served.save(run, 5)
    dialog.locator(".primary").click()
    expect(dialog.get_by_role("alert")).to_contain_text("nothing was changed")
    expect(dialog).to_contain_text("to 5, will go")
    assert len(steps(served, run)) == 6
    dialog.locator(".primary").click()
    expect(page.get_by_role("status")).to_contain_text("went to the trash")
    assert len(steps(served, run)) == left


@pytest.mark.parametrize(("button", "at"), [("Roll back…", [0]), ("Delete…", [1]), ("Delete…", [])])
def test_force_covers_only_the_tags_that_the_dialog_showed(page, served, button, at):
    run = f"forced {button} {at}"
    served.save(run, 0)
    served.save(run, 1, tags=["scratch"])
    page.goto(address(run, *at))
    page.get_by_role("button", name=button).click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Force").check()
    served.tag(f"{run}@1", "prod")
    dialog.locator(".primary").click()
    expect(dialog.get_by_role("alert")).to_contain_text("tags on these checkpoints changed")
    assert steps(served, run) == [0, 1]
    dialog.get_by_label("prod").check()
    dialog.locator(".primary").click()
    expect(page.get_by_role("status")).to_contain_text("went to the trash")
