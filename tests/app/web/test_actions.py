import html
import re
from urllib.parse import urlencode

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.app.web.conftest import READ_TOKEN, TOKEN, act, sign_in


@pytest.fixture
def run(served, request):
    name = request.node.name[5:35] + " #?é"
    for step, loss in enumerate([3, 1, 2, 4]):
        tags = ["good"] * (step == 2)
        served.save(name, np.full(2, step), step=step, metrics={"loss": loss}, tags=tags)
    return name


def address(run, *rest):
    return "/".join(["runs", run.replace("#", "%23").replace("?", "%3F"), *map(str, rest)])


def undo(page):
    with page.expect_navigation():
        page.get_by_role("button", name="Undo").click()


def steps(served, run):
    return [checkpoint.step for checkpoint in served.checkpoints(run)]


def test_tagging_labelling_and_forking(page, served, run):
    page.goto(address(run, 1))
    dialog = act(page, "Tag…", {"Tag": "good"})
    expect(dialog.get_by_role("alert")).to_contain_text("step 2 has the tag good; tick “Move")
    assert served.inspect(f"{run}@good").checkpoint.step == 2
    dialog.get_by_label("Move it here").check()
    dialog.locator(".primary").click()
    expect(page.locator(".heading .tag")).to_have_text("good")
    act(page, "Label…", {"Metric": "mmlu", "Value": "0.31", "Metadata key": "note", "Text": "ok"})
    expect(page.locator(".facts dd")).to_have_text(["1", "0.31", "ok"])
    dialog = act(page, "Label…", {"Metadata key": "note"})
    expect(dialog.get_by_role("alert")).to_contain_text("What should note be?")
    dialog.get_by_label("Remove the names").check()
    dialog.locator(".primary").click()
    expect(page.locator(".facts dd")).to_have_text(["1", "0.31"])
    act(page, "Remove the tag good")
    expect(page.locator(".heading .tag")).to_have_count(0)
    act(page, "Fork…", {"Name of the new run": "branch"})
    expect(page.locator(".descent li")).to_have_text(["branch@1", f"{run}@1"])
    assert served.load("branch").tolist() == [1, 1]
    page.goto("runs/branch")
    expect(page.locator(".tile").last).to_have_text(f"Started from {run}@1")
    served.delete(f"{run}@1")
    served.save(run, "a stranger", step=1)
    page.goto("runs/branch/1")
    expect(page.locator(".descent li").last).to_have_text(f"{run}@1 removed")
    page.goto(address(run))
    page.get_by_label("This run").get_by_role("link", name="History").click()
    expect(page.locator(".sentence")).to_contain_text(
        [
            "saved",
            "deleted, to the trash",
            "lost the tag good",
            "meta note changed",
            "mmlu = 0.31",
            "got the tag good, which was at step 2",
            "saved",
        ]
    )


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


def test_a_run_is_renamed_deleted_and_brought_back(page, served, run):
    page.goto(address(run))
    act(page, "Rename…", {"New name": "renamed"})
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")
    assert page.goto(address(run, 1)).status == 404
    page.get_by_role("link", name="Open renamed").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed@1")
    page.goto("runs/renamed")
    act(page, "Delete…", {"Force": True})
    expect(page.get_by_role("status")).to_contain_text("The run renamed, with 4 checkpoints,")
    assert steps(served, "renamed") == []
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")
    assert steps(served, "renamed") == [0, 1, 2, 3]
    page.get_by_label("This run").get_by_role("link", name="History").click()
    expect(page.locator(".sentence", has_text="steps 0, 1, 2, 3")).to_have_count(2)
    page.get_by_label("Kind of event").select_option("deleted")
    expect(page.locator(".sentence")).to_have_count(1)
    page.get_by_label("By whom").fill("nobody")
    expect(page.get_by_text("no such events")).to_be_visible()


def test_retention_removes_what_its_preview_showed(page, served, run):
    page.goto(address(run))
    page.get_by_label("This run").get_by_role("link", name="Retention").click()
    page.get_by_label("Keep the best").fill("1")
    page.get_by_label("By the metric").fill("lsos")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("alert")).to_contain_text("did you mean 'loss'")
    page.get_by_label("By the metric").fill("loss")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_label("Preview").locator("tbody th")).to_have_text(["0"])
    assert steps(served, run) == [0, 1, 2, 3]
    page.wait_for_load_state()
    page.get_by_label("Keep the last").fill("2")
    expect(page.get_by_role("button", name="Apply")).to_have_count(0)
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Apply and remove 1").click()
    expect(page.locator(".tiles")).to_contain_text("the 1 with the lowest loss")
    assert steps(served, run) == [1, 2, 3]
    undo(page)
    assert steps(served, run) == [0, 1, 2, 3] and not served.retention(run).has_rules


def preview(page, run, fields):
    page.goto("retention?" + urlencode({"run": run}))
    for label, text in fields.items():
        page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Preview").click()


def test_a_preview_that_a_save_has_outdated_is_made_anew(page, served, run):
    preview(page, run, {"Keep the last": "1"})
    apply = page.get_by_role("button", name="Apply and remove")
    expect(apply).to_have_text("Apply and remove 2")
    served.save(run, 0)
    apply.click()
    expect(page.get_by_role("status")).to_contain_text("nothing was done")
    expect(apply).to_have_text("Apply and remove 3")
    assert steps(served, run) == [0, 1, 2, 3, 4]
    apply.click()
    expect(page.get_by_role("status")).to_contain_text("3 checkpoints went to the trash")
    assert steps(served, run) == [2, 4]


def test_the_best_end_of_a_metric_is_the_curves_or_is_asked_for(page, served):
    for value in (0.9, 0.1, 0.5):
        served.save("graded", 0, metrics={"accuracy": value, "score": value})
    preview(page, "graded", {"Keep the best": "1", "By the metric": "accuracy"})
    expect(page.get_by_label("Preview").locator("tbody th")).to_have_text(["1"])
    preview(page, "graded", {"Keep the best": "1", "By the metric": "score"})
    expect(page.get_by_role("alert")).to_contain_text("Choose in “Best is”")


@pytest.mark.parametrize("form", ["Delete…", "Rename…", "retention"])
def test_a_form_does_not_act_on_the_run_that_took_its_runs_name(page, served, form):
    run = f"swapped {form}"
    for name in (run, f"other {form}"):
        for step in range(2):
            served.save(name, step)
    if form == "retention":
        preview(page, run, {"Keep the last": "1"})
    else:
        page.goto(address(run))
        page.get_by_role("button", name=form).click()
    confirm = page.locator("#preview .primary, dialog[open] .primary")
    expect(confirm).to_be_enabled()
    served.rename(run, f"former {form}")
    served.rename(f"other {form}", run)
    history = served.history()
    confirm.click()
    expect(page.get_by_role("alert").last).to_contain_text("another run has taken the name")
    assert served.history() == history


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


def test_every_result_says_what_happened_and_can_be_undone(page, served, run):
    def state():
        checkpoints = [(c.id, c.tags, c.metrics, c.meta) for c in served.checkpoints(run)]
        return checkpoints, [each.name for each in served.runs()]

    served.label(f"{run}@1", meta={"betas": [0.9, 2**70]})
    served.delete(f"{run}@0")
    labels = {"Metric": "loss", "Value": "7", "Metadata key": "betas", "Text": "none"}
    before = state()
    for place, button, fields, said in [
        (address(run, 1), "Tag…", {"Tag": "new"}, f"Tagged {run}@1 as new"),
        (address(run, 1), "Tag…", {"Tag": "good", "Move it": True}, "from step 2 to step 1"),
        (address(run, 2), "Remove the tag good", {}, "Removed the tag good"),
        (address(run, 1), "Label…", labels, "set loss to 7.0 and set betas to none"),
        (address(run, 1), "Fork…", {"Name of the new run": "twig"}, "Started the run twig"),
        (address(run), "Rename…", {"New name": "briefly"}, "to briefly"),
        ("trash", f"Restore {run}@0", {}, "came back from the trash"),
    ]:
        page.goto(place)
        act(page, button, fields)
        expect(page.get_by_role("status")).to_contain_text(said)
        assert state() != before
        undo(page)
        assert state() == before, button


def test_a_read_only_visitor_sees_no_control(stranger, served, run):
    served.delete(f"{run}@0")
    stranger.goto(address(run))
    sign_in(stranger, READ_TOKEN)
    pages = address(run), address(run, 2), "trash", "retention?run=gpt2&preview=1&keep_last=1"
    for page in pages:
        assert stranger.goto(page).ok
        expect(stranger.locator("main :is([method=post], [data-opens])")).to_have_count(0)
    expect(stranger.get_by_role("link", name=re.compile("Tokens|Projects"))).to_have_count(0)


def test_no_form_works_for_a_reader_or_another_site_or_an_overwritten_step(site, http, served, run):
    served.delete(f"{run}@0")
    pages = address(run), address(run, 2), "trash", "retention?run=gpt2&preview=1&keep_last=1"
    refs = served.checkpoints(run)[1].pinned
    text = "".join(http.get(page).text for page in pages)
    actions = set(map(html.unescape, re.findall(r'action="(\S*)"[^>]* data-action', text)))
    assert len({httpx.URL(action).path for action in actions}) == 10
    fields = {"tag": "good", "name": "x", "key": "k", "force": "1", "keep_last": "1", "refs": refs}
    served.save(run, "other", step=2, overwrite=True, force=True)
    history = served.history()
    with httpx.Client(trust_env=False, timeout=60) as browser:
        for token, headers in [(READ_TOKEN, {}), (TOKEN, {"Origin": "https://other.invalid"})]:
            browser.post(f"{site.home}/sign-in", data={"token": token})
            for action in actions:
                reply = browser.post(
                    httpx.URL(site.home).join(action), data=fields, headers=headers
                )
                assert reply.status_code == 403, action
        for action in filter(lambda action: "/runs/" in action or "checkpoints" in action, actions):
            assert browser.post(httpx.URL(site.home).join(action), data=fields).status_code == 409
    assert served.history() == history


def test_the_history_of_a_run_is_paged_among_other_runs_events(http, served):
    for step in range(60):
        served.save("busy" if step % 6 else "quiet", step, step=step)
        served.label(f"{'busy' if step % 6 else 'quiet'}@{step}", metrics={"n": step})
    for run, pages in [("busy", 2), ("quiet", 1)]:
        seen, link = [], f"history?run={run}"
        while link:
            text = http.get(link).text
            seen.append(re.findall(r'<td class="n">(\d+)</td>', text))
            link = html.unescape("".join(re.findall(r'"page-older" href="/vault/(.*?)"', text)))
        assert len(seen) == pages
        assert [int(step) for page in seen for step in page] == [
            event.step for event in reversed(served.history(run))
        ]


def test_a_run_page_shows_checkpoints_as_they_arrive(page, served, run):
    page.goto(address(run))
    expect(page.locator(".live")).to_be_visible()
    page.get_by_label("Step 0 as A").check()
    page.get_by_role("button", name="Rename…").click()
    page.get_by_label("New name").fill("half typed")
    served.save(run, 0, metrics={"loss": 0.5})
    page.wait_for_timeout(500)
    expect(page.get_by_label("New name")).to_have_value("half typed")
    page.keyboard.press("Escape")
    expect(page.locator(".extremes")).to_have_text("Best (lowest) 0.5 at step 4")
    expect(page.get_by_label("Step 0 as A")).to_be_checked()
    for control in (page.get_by_label("Step 1 as B"), page.get_by_role("link", name="Open the")):
        control.focus()
        step = served.save(run, 0).step
        expect(page.get_by_label(f"Step {step} as B")).to_be_visible()
        expect(control).to_be_focused()
