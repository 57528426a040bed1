import html
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.app.web.conftest import READ_TOKEN, TOKEN, act, address, preview, sign_in, steps, undo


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
    expect(page.locator("form[aria-busy]")).to_have_count(0)
    expect(page.get_by_role("alert")).to_contain_text("another run has taken the name")
    assert served.history() == history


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


@pytest.mark.parametrize("action", ["label", "tag", "fork", "restore", "retention"])
def test_no_undo_overwrites_what_was_done_since(page, served, action):
    run = f"since-{action}"
    for step in range(3):
        served.save(run, step, metrics={"loss": 2}, tags=["good"] * (step == 2))
    served.delete(f"{run}@0")
    page.goto("trash" if action == "restore" else address(run, 1))
    if action == "retention":
        preview(page, run, {"Keep the last": "5"})
        page.get_by_role("button", name="Apply").click()
    else:
        forms = {
            "label": ("Label…", {"Metric": "loss", "Value": "7"}),
            "tag": ("Tag…", {"Tag": "good", "Move it": True}),
            "fork": ("Fork…", {"Name of the new run": "since"}),
            "restore": (f"Restore {run}@0", {}),
        }
        act(page, *forms[action])
    expect(page.get_by_role("button", name="Undo")).to_be_visible()
    {
        "label": lambda: served.label(f"{run}@1", metrics={"loss": 9}),
        "tag": lambda: served.untag(run, "good"),
        "fork": lambda: served.save("since", 5),
        "restore": lambda: served.tag(f"{run}@0", "prod"),
        "retention": lambda: served.set_retention(run, keep_last=9),
    }[action]()
    history = served.history()
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("no longer be undone[^;]*$"))
    assert served.history() == history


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


def test_a_refusal_advises_the_box_remove_only_to_those_who_have_it(http, served, run):
    made = http.post("v1/tokens", json={"name": "labeller", "role": "save"}).json()
    action = address(run, 0, "label") + f"?id={served.checkpoints(run)[0].id}"
    job = {"Authorization": f"Bearer {made['token']}"}
    assert "Fill that in." in http.post(action, data={"key": "note"}, headers=job).text
    assert "tick “Remove”" in http.post(action, data={"key": "note"}).text
    http.delete("v1/tokens/labeller").raise_for_status()
