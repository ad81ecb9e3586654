"""Clearing the inbox in Chromium, by keyboard alone."""

import pytest
from playwright.sync_api import expect

from tests.project import picks

AGENT = """
case "$CYBERINE_RUN $CYBERINE_TURN" in
"question"*" 1") echo 'QUESTION: Tabs or spaces?' ;;
dismissed*) exit 1 ;;
failed*) [ -e "$DESK/fixed" ] && echo NAME > failed.txt ;;
*) echo NAME > "$CYBERINE_RUN.txt" ;;
esac
"""
REVIEW = "[ $CYBERINE_RUN = held ] && echo VERDICT: risk || echo VERDICT: approve"
ITEMS = {
    "question": ((), ["Control+Enter"]),
    "question2": ((), ["Control+Enter"]),
    "picked": (("--manual", "--fleet=ann,bob"), ["j", "p"]),
    "judged": (("--manual", "--fleet=ann,bob"), ["a"]),
    "held": ((), ["l"]),
    "ready": (("--no-land",), ["l"]),
    "failed": ((), ["t"]),
    "dismissed": ((), ["x"]),
}


@pytest.mark.long
def test_eight_mixed_items_are_cleared_with_few_keys(project, serve, page):
    for name in ("ann", "bob"):
        project.engine(name, AGENT.replace("NAME", name), review=REVIEW, judge=picks("ann"))
    project.configure(fleet=["ann"], check="true", repairs=0, roles={"review": "ann"})
    for name, (flags, _) in ITEMS.items():
        project.run(*flags, task=name, id=name, code=None)
    project.signal("fixed")
    page.goto(serve().link)
    rows, pressed = page.locator("#needs-you a.run"), []
    expect(rows).to_have_count(8)
    order = rows.locator(".title").all_inner_texts()

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
            pressed.append(key)

    press("j", "j", "Enter")
    expect(page.locator("h1")).to_have_text(order[1])
    page.go_back()
    expect(rows.nth(1)).to_be_focused()
    page.reload()
    expect(rows.nth(1)).to_be_focused()
    press("Enter")
    for name in (*order[1:], order[0]):
        expect(page.locator("h1")).to_have_text(name)
        if name.startswith("question"):
            page.keyboard.type("Tabs")
        press(*ITEMS[name][1])
    expect(page.get_by_text("Nothing else needs you")).to_be_visible()
    press("b")

    expect(page.locator("#landed a.run")).to_have_count(7)
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    assert len(pressed) == 14
    assert sorted(project.landings()) == sorted(ITEMS.keys() - {"dismissed"})
    assert (project.read("picked.txt"), project.read("judged.txt")) == ("bob\n", "ann\n")
    assert project.state("dismissed")["state"] == "cancelled"
