import html
import re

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


def steps(served, run):
    return [checkpoint.step for checkpoint in served.checkpoints(run)]


def test_tagging_labelling_and_forking(page, served, run):
    page.goto(address(run, 1))
    dialog = act(page, "Tag…", {"Tag": "good"})
    expect(dialog.get_by_role("alert")).to_contain_text("2")
    assert served.inspect(f"{run}@good").checkpoint.step == 2
    dialog.get_by_label("Move it here").check()
    dialog.locator(".primary").click()
    expect(page.locator(".heading .tag")).to_have_text("good")
    act(page, "Label…", {"Metric": "mmlu", "Value": "0.31", "Metadata key": "note", "Text": "ok"})
    expect(page.locator(".facts dd")).to_have_text(["1", "0.31", "ok"])
    act(page, "Label…", {"Metadata key": "note"})
    expect(page.locator(".facts dd")).to_have_text(["1", "0.31"])
    act(page, "Remove the tag good")
    expect(page.locator(".heading .tag")).to_have_count(0)
    act(page, "Fork…", {"Name of the new run": "branch"})
    expect(page.locator(".descent li")).to_have_text(["branch@1", f"{run}@1"])
    assert served.load("branch").tolist() == [1, 1]
    served.delete(f"{run}@1")
    page.reload()
    expect(page.locator(".descent li").last).to_have_text(f"{run}@1 removed")
    page.goto(address(run))
    page.get_by_label("This run").get_by_role("link", name="History").click()
    expect(page.locator(".sentence")).to_contain_text(
        [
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
    expect(dialog.get_by_role("alert")).to_contain_text("is tagged 'good'")
    dialog.get_by_label("Force").check()
    dialog.locator(".primary").click()
    expect(page.get_by_role("status")).to_contain_text("2 checkpoints")
    assert steps(served, run) == [0, 1]
    page.get_by_role("button", name="Undo").click()
    expect(page.locator(".tags")).to_have_text("good")

    page.goto(address(run, 0))
    act(page, "Delete…")
    expect(page.get_by_role("status")).to_have_text(f"{run}@0 is in the trash.")
    served.delete(f"{run}@3")
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)
    assert steps(served, run) == [0, 1, 2]
    page.get_by_label("This run").get_by_role("link", name="Trash").click()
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
    act(page, "Delete…", {"Force": True})
    expect(page.get_by_role("status")).to_have_text("The run renamed is in the trash.")
    assert steps(served, "renamed") == []
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")
    assert steps(served, "renamed") == [0, 1, 2, 3]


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
    text = "".join(http.get(page).text for page in pages)
    actions = set(map(html.unescape, re.findall(r'action="(\S*)"[^>]* data-action', text)))
    assert len({httpx.URL(action).path for action in actions}) == 10
    fields = {"tag": "good", "name": "x", "key": "k", "force": "1", "keep_last": "1"}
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
        for action in filter(lambda action: "id=" in action, actions):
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
