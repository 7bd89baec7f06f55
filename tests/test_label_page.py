"""The labelling page, in a real browser."""

import json
import os
import re
import shutil
import threading
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import label_in_browser
from helpers import ROOT, finish, flags, metrics, start

CANDIDATES = [[f"{letter}{number}" for letter in "abcd"] for number in range(4)]


@pytest.fixture
def page():
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser).new_context().new_page()


def begin_round(queries, candidates):
    answers = []
    thread = threading.Thread(target=lambda: answers.extend(label_in_browser.ask(queries, candidates)), daemon=True)
    thread.start()
    return answers, thread


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setattr(label_in_browser, "UNDO_SECONDS", 60)
    label_in_browser.serve.cache_clear()
    return label_in_browser.serve()[1]


def key_of(page, text):
    return str(page.locator(".candidate span").all_text_contents().index(text) + 1)


def test_keys_undo_skip_double_click_reload_and_rounds(page, address, monkeypatch):
    answers, thread = begin_round(["q0", "q1", "q2", "q3"], CANDIDATES)
    page.goto(address)
    expect(page.locator("#query")).to_have_text("q0")
    page.keyboard.press(key_of(page, "a0"))
    expect(page.locator("#query")).to_have_text("q1")
    page.keyboard.press("u")
    expect(page.locator("#query")).to_have_text("q0")
    page.keyboard.press(key_of(page, "c0"))
    expect(page.locator("#query")).to_have_text("q1")
    page.get_by_text("d1").dblclick(delay=100)
    expect(page.locator("#count")).to_have_text("2 of 4 answered, 1 saved")
    page.reload()
    expect(page.locator("#query")).to_have_text("q2")
    page.keyboard.press("s")
    expect(page.locator("#query")).to_have_text("q3")
    monkeypatch.setattr(label_in_browser, "UNDO_SECONDS", 0.5)
    page.keyboard.press(key_of(page, "b3"))
    expect(page.locator("#count")).to_contain_text("4 of 4")
    context = page.context
    page.close()
    thread.join(20)
    assert answers == [2, 3, None, 1]

    page = context.new_page()
    page.goto(address)
    expect(page.locator("#status")).to_contain_text("Training is running")
    text = "<img src=x onerror=\"document.title='run'\"></script><b>bold</b>"
    begin_round([text], [[text + "\n\n"] * 4])
    expect(page.locator("#status")).to_contain_text("Round 2 is ready")
    assert page.locator("#query, .candidate span").all_text_contents() == [text] + [text + "↵↵"] * 4
    assert page.locator("img, b").count() == 0


def test_candidates_are_shuffled():
    desk = label_in_browser.Desk()
    label_in_browser.random.seed(0)
    desk.begin(["q"] * 40, [list("abcd")] * 40)
    for _ in range(40):
        with desk.changed:
            assert desk.submit(desk.turn, "0")
    assert set(desk.answers) == {0, 1, 2, 3}


def test_only_the_page_itself_can_answer_and_only_once(address):
    desk = label_in_browser.serve()[0]
    desk.begin(["q0", "q1"], CANDIDATES[:2])
    body = json.dumps({"turn": desk.turn, "choice": "0"}).encode()

    def post(url, content=body, **headers):
        try:
            return urllib.request.urlopen(urllib.request.Request(url, content, headers)).status
        except urllib.error.HTTPError as error:
            return error.code

    assert address.startswith("http://127.0.0.1:")
    assert post(address.rsplit("/", 2)[0] + "/answer") == post(address + "answer", Origin="http://localhost:1") == 403
    assert post(address + "answer", b"[]") == 400 and not desk.answers
    assert [post(address + "answer") for _ in range(2)] == [200, 409] and len(desk.answers) == 1


def test_a_killed_run_keeps_what_the_page_called_saved(page, tiny):
    labeler = f"{ROOT}/examples/label_in_browser.py:ask"
    command = [ROOT / "train_reward_sentiment.py", *flags(tiny, False, labeler=labeler, num_labels=5, resume=True)]
    chosen = []
    for questions, answers in (5, 2), (3, 3):
        process = start(*command)
        try:
            page.goto(next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line))))
            for answered in range(answers):
                expect(page.locator("#count")).to_contain_text(f"{answered} of {questions} answered")
                chosen.append(page.locator(".candidate span").all_text_contents()[1].replace("↵", "\n"))
                page.keyboard.press("2")
            if answers < questions:
                expect(page.locator("#count")).to_contain_text("2 saved", timeout=20_000)
            else:
                finish(process)
        finally:
            process.kill()
            process.wait()
        expect(page.locator("#status")).to_contain_text("ended or stopped")
    assert [row[f"sample{row['best']}"] for row in metrics(Path("run"), "labels.jsonl")] == chosen
