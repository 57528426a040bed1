import html
import re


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
