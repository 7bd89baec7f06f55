"""The labelling page, in a real browser."""

import itertools
import json
import os
import random
import re
import socket
import socketserver
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.sync_api import expect

from helpers import ROOT, finish, flags, free_port, metrics, refusal, start, summary
from rlhf_tools.features.labelling import asking
from rlhf_tools.features.labelling import page as server

CANDIDATES = [[f"{letter}{number}" for letter in "abcd"] for number in range(4)]
UNDO_SECONDS = "rlhf_tools.features.labelling.desk.UNDO_SECONDS"
expect.set_options(timeout=40_000)


def serve():
    return server.serve(Path(".label_page.json").resolve())


def run_info(queries, **changes):
    return {"settings": {"output_dir": "."}, "round": 1, "rounds": 2, "cut": [False] * len(queries)} | changes


def begin_round(queries, candidates, changes=None):
    answers = []
    asked = server.ask(queries, candidates, run_info(queries, **changes or {}))
    thread = threading.Thread(target=lambda: answers.extend(asked), daemon=True)
    thread.start()
    return answers, thread


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setattr(UNDO_SECONDS, 60)
    return serve()[1]


def ready(page, query=None):
    """Until the item has been on screen long enough to be answered."""
    if query is not None:
        expect(page.locator("#query")).to_have_text(query)
    page.wait_for_selector("body[data-state=asking]:not(.fresh)")


def in_state(page, state):
    expect(page.locator("body")).to_have_attribute("data-state", state)


def key_of(page, text):
    return str(page.locator(".candidate span").all_text_contents().index(text) + 1)


def test_keys_undo_skip_double_click_reload_and_rounds(page, address, monkeypatch):
    answers, thread = begin_round(["q0", "q1", "q2", "q3"], CANDIDATES)
    page.goto(address)
    ready(page, "q0")
    page.keyboard.press(key_of(page, "a0"))
    expect(page.locator("#query")).to_have_text("q1")
    page.keyboard.press("u")
    ready(page, "q0")
    page.keyboard.press(key_of(page, "c0"))
    ready(page, "q1")
    page.locator(".candidate", has_text="d1").locator("kbd").dblclick(delay=100)
    expect(page.locator("#count")).to_have_text("2 of 4 answered")
    page.reload()
    ready(page, "q2")
    page.keyboard.press("s")
    ready(page, "q3")
    monkeypatch.setattr(UNDO_SECONDS, 1.5)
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
    begin_round([text], [[text + "\n\n"] * 4], {"round": 2})
    ready(page)
    expect(page.locator("#round")).to_have_text("Round 2 of 2:")
    assert page.locator("#query, .candidate span").all_text_contents() == [text] + [text + "↵↵"] * 4
    assert page.locator("img, b").count() == 0


def test_no_answer_that_was_not_meant(page, address):
    long = "word " * 900
    answers, thread = begin_round(["q0", "q1", long, long + "x"], [["one two three four five six"] * 4] * 4)
    desk = serve()[0]
    page.clock.install()
    page.goto(address)
    ready(page, "q0")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)  # so that the test's own speed does not matter
    page.keyboard.down("1")
    expect(page.locator("#query")).to_have_text("q1")
    for _ in range(6):  # pressed again, or repeated by a remote desktop
        page.keyboard.press("2")
        page.clock.run_for(200)
    page.clock.resume()
    ready(page)
    page.keyboard.down("1")  # still held
    page.keyboard.up("1")

    box = page.locator(".candidate span").first.bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + 120, box["y"] + 10, steps=4)
    page.mouse.up()
    assert "one two" in page.evaluate("getSelection().toString()")

    page.locator("#skip").click()
    ready(page, long)
    page.keyboard.press("Space")
    page.wait_for_function("scrollY > 400")
    assert len(desk.answers) == 2 and desk.answers[1] is None
    expect(page.locator(".candidate").last).to_be_in_viewport()
    page.wait_for_timeout(500)  # the scrolling is animated
    page.keyboard.press("1")
    ready(page, long + "x")
    assert page.evaluate("scrollY") == 0

    page.keyboard.press("1")
    in_state(page, "confirming")
    assert int(re.search(r"\((\d+) s\)", page.locator("#undo").inner_text())[1]) > 30
    page.keyboard.press("f")
    thread.join(20)
    assert len(answers) == 4


def test_on_a_phone_the_post_stays_in_view_and_blanks_and_cuts_are_marked(page, monkeypatch):
    monkeypatch.setenv("LABEL_INSTRUCTIONS", "Pick the <b>kindest</b>.")
    run = {"settings": {"output_dir": ".", "task": "tldr", "num_labels": 9}, "saved": 5, "cut": [True]}
    _, address = serve()
    begin_round(["word " * 500], [["", " \n", "long " * 80, "longer " * 80]], run | {"round": 2, "round_size": 3})
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto(address)
    ready(page)
    expect(page.locator("#status")).to_have_text("Pick the <b>kindest</b>.")
    expect(page.locator("#cut")).to_be_visible()
    assert sorted(page.locator(".candidate em").all_text_contents()) == ["empty", "only white space"]
    assert (
        " ".join(page.locator("#counts").inner_text().split())
        == "Round 2 of 2: 2 of 3 answered Whole run: 5 of 9 saved"
    )
    page.evaluate("scrollTo(0, 9999)")
    expect(page.locator("#post")).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".candidate").last).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_undo_has_no_time_limit_takes_the_next_key_and_says_when_it_is_too_late(page, address, monkeypatch):
    monkeypatch.setattr(UNDO_SECONDS, 0.01)
    begin_round(["q0", "q1", "q2"], CANDIDATES[:3])
    desk = serve()[0]
    page.goto(address.removesuffix("/"))
    ready(page, "q0")
    assert "↵ is a line break" in page.locator("#legend").inner_text()
    correction = key_of(page, "c0")
    page.keyboard.press(key_of(page, "a0"))
    ready(page, "q1")
    page.route("**/answer", lambda route: time.sleep(0.3) or route.continue_())
    page.keyboard.press("u")
    page.keyboard.press(correction)
    while desk.answers != [2]:
        page.wait_for_timeout(50)
    ready(page, "q1")
    page.keyboard.press("1")
    ready(page, "q2")
    page.keyboard.press("u")
    ready(page, "q1")
    page.keyboard.press("u")
    expect(page.locator("#notice")).to_contain_text("Too late")
    assert desk.answers == [2]


def test_selecting_text_and_moving_the_focus_never_answer(page, address):
    begin_round(["post " * 400, "q1", "q2"], [["sample words " * 25] * 4] * 3)
    desk = serve()[0]
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(address)
    ready(page)
    box = page.locator(".candidate span").first.bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + 90, box["y"] + 10, steps=4)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()").startswith("sample")
    page.locator(".candidate span").nth(1).click()
    page.wait_for_timeout(700)
    assert not desk.answers and page.evaluate("getSelection().isCollapsed")

    page.evaluate("scrollTo(0, 9999)")
    page.locator("#skip").focus()
    for _ in range(4):
        page.keyboard.press("Shift+Tab")
        page.wait_for_timeout(100)
        card, post = page.locator(".candidate:focus").bounding_box(), page.locator("#post").bounding_box()
        assert card["y"] >= post["y"] + post["height"] - 1

    page.locator("#skip").focus()
    page.keyboard.press("Space")
    ready(page, "q1")
    page.keyboard.press("Space")
    page.locator(".candidate span").first.click()
    ready(page, "q2")
    assert desk.answers[0] is None and desk.answers[1] is not None


@pytest.mark.parametrize("key", ["Space", "PageDown", "End"])
def test_the_scroll_keys_reach_the_last_of_four_long_samples(page, address, key):
    begin_round(["post " * 300], [["long " * 150 + "end"] * 4])
    page.set_viewport_size({"width": 900, "height": 650})
    page.goto(address)
    ready(page)
    for _ in range(6):
        page.keyboard.press(key)
        page.wait_for_timeout(200)
    expect(page.locator(".candidate").last).to_be_in_viewport(ratio=0.95)


def test_a_hung_run_is_shown_and_its_hidden_item_takes_no_answer(page):
    desk, address = server.show([], [], run_info([]))
    Path("metrics.jsonl").touch()
    os.utime("metrics.jsonl", (0, time.time() - 310))
    page.goto(address)
    expect(page.locator("#detail")).to_contain_text("nothing for 5 min")
    begin_round(["q0"], CANDIDATES[:1])
    ready(page, "q0")
    page.route("**/state?*", lambda route: route.abort())
    in_state(page, "stopped")
    page.keyboard.press("1")
    page.wait_for_timeout(300)
    assert desk.answers == []


def test_candidates_are_shuffled():
    desk = serve()[0]
    random.seed(0)
    desk.begin(["q"] * 40, [list("abcd")] * 40, {})
    for _ in range(40):
        with desk.changed:
            assert desk.submit(desk.turn, "0")
    assert set(desk.answers) == {0, 1, 2, 3}


def test_only_the_page_itself_can_answer_and_only_once(address):
    desk = serve()[0]
    desk.begin(["q0", "q1"], CANDIDATES[:2], run_info("ab"))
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


def printed_address(process):
    return next(found[0] for line in process.stdout if (found := re.search(r"http://127\S+", line)))


def answer(page, count, key="2"):
    """Answers the item that is shown with this count, and returns the text that it chose."""
    expect(page.locator("#count")).to_contain_text(count)
    ready(page)
    text = page.locator(".candidate span").all_text_contents()[1].replace("↵", "\n")
    page.keyboard.press(key)
    return text


def finish_round(page):
    in_state(page, "confirming")
    page.keyboard.press("f")


def test_an_open_tab_follows_a_run_through_a_kill_and_its_end(page, tiny):
    options = dict(labeler="browser", num_labels=5, initial_labels=2, retrainings=1, resume=True, held_out_fraction=0)
    command = [ROOT / "train_policy_sentiment.py", *flags(tiny, **options)]
    process = start(*command)
    try:
        page.goto(address := printed_address(process))
        slow = page.context.browser.new_context().new_page()  # it shares nothing with the first
        slow.goto(address)
        expect(page.locator("#status")).to_contain_text("most positive")
        chosen = [answer(page, f"{done} of 2 answered") for done in range(2)]
        finish_round(page)
        chosen.append(answer(page, "0 of 3 answered"))
        expect(page.locator("#count")).to_contain_text("1 of 3")
        process.kill()
        in_state(page, "stopped")

        process = start(*command)
        assert printed_address(process) == address
        expect(page.locator("#whole")).to_have_text("Whole run: 3 of 5 saved")
        chosen += [answer(page, f"{done} of 3 answered") for done in (1, 2)]
        expect(page.locator("#round")).to_have_text("Round 2 of 2:")
        held = []
        slow.route("**/state?*", lambda route: held.append(route))
        finish_round(page)
        while not Path("run/summary.json").exists():
            page.wait_for_timeout(50)
        page.wait_for_timeout(1000)
        slow.unroute_all(behavior="ignoreErrors")
        in_state(slow, "done")
        assert "count from 1" not in finish(process)
    finally:
        process.kill()
    page.wait_for_timeout(600)  # a poll that fails
    in_state(page, "done")
    page.reload()
    in_state(page, "done")
    expect(slow.locator("#whole")).to_have_text("Whole run: 5 of 5 saved")
    assert [row[f"sample{row['best']}"] for row in metrics(Path("run"), "labels.jsonl")] == chosen
    assert Path("run/.label_page.json").stat().st_mode & 0o077 == 0


def forward(port):
    """As `ssh -L` does, from another port."""

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as remote:
                threading.Thread(target=pump, args=(self.request, remote), daemon=True).start()
                pump(remote, self.request)

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]


def test_two_processes_wait_for_a_slow_labeller_behind_a_forwarded_port(page, tiny):
    Path("impatient.py").write_text("""
import datetime, torch.distributed as dist, train_reward_sentiment as script
collect_labels = script.collect_labels
def impatiently(*arguments):
    dist.barrier()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=4))
    labels = collect_labels(*arguments)
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=200))
    return labels
script.collect_labels = impatiently
script.main()
""")
    port = free_port()
    group = dict(ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    group |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), LABEL_PORT=str(port), PYTHONPATH=str(ROOT))
    words = flags(tiny, False, labeler="browser", num_labels=2, held_out_fraction=0)
    first, second = (start("impatient.py", *words, RANK=rank, LOCAL_RANK=rank, **group) for rank in "01")
    try:
        page.goto(printed_address(first).replace(f"127.0.0.1:{port}", f"localhost:{forward(port)}"))
        time.sleep(5)
        for done in range(2):
            answer(page, f"{done} of 2 answered")
        finish_round(page)
        finish(first)
        finish(second)
    finally:
        first.kill()
        second.kill()
    assert summary(Path("run"))["labels"]["trained"] == 2


def test_a_busy_port_is_named_with_the_remedy(tiny, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        monkeypatch.setenv("LABEL_PORT", port := str(busy.getsockname()[1]))
        message = refusal(capsys, tiny, labeler="browser")
    assert f"port {port}" in message and "Set LABEL_PORT" in message and message.count("\n") == 1


@pytest.mark.parametrize("undo", [lambda page: page.keyboard.press("u"), lambda page: page.locator("#undo").click()])
def test_undo_right_after_a_click_takes_back_that_click(page, address, undo):
    begin_round(["q0", "q1", "q2"], CANDIDATES[:3])
    desk = serve()[0]
    page.clock.install()
    page.goto(address)
    ready(page, "q0")
    page.keyboard.press(key_of(page, "c0"))
    ready(page, "q1")
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)
    page.locator(".candidate span", has_text="a1").click()
    undo(page)
    page.clock.resume()
    expect(page.locator(".candidate", has_text="your undone answer").locator("span")).to_have_text("a1")
    page.keyboard.press(key_of(page, "d1"))
    ready(page, "q2")
    assert desk.answers == [2, 3]


def test_an_azerty_digit_answers_and_an_undone_item_marks_the_answer(page, address):
    begin_round(["q0", "q1"], CANDIDATES[:2])
    page.goto(address)
    ready(page, "q0")
    second = page.locator(".candidate span").nth(1).inner_text()
    page.locator("body").dispatch_event("keydown", {"key": "é", "code": "Digit2"})
    ready(page, "q1")
    page.keyboard.press("u")
    ready(page, "q0")
    expect(page.locator(".candidate", has_text="your undone answer").locator("span")).to_have_text(second)


@pytest.mark.parametrize("key", ["Space", "PageDown", "ArrowDown"])
def test_on_a_phone_the_scroll_keys_read_the_post_and_then_the_samples(page, address, key):
    begin_round(["post " * 150], [["long " * 40] * 4])
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(address)
    ready(page)
    page.keyboard.press(key)
    assert page.evaluate("post.scrollTop > 0 && scrollY == 0")
    for _ in range(16):
        page.keyboard.press(key)
        page.wait_for_timeout(60)
    assert page.evaluate("post.scrollTop + post.clientHeight >= post.scrollHeight - 1")
    expect(page.locator(".candidate").last).to_be_in_viewport(ratio=0.9)


def test_after_a_resume_between_rounds_the_page_says_that_the_run_trains(page, tiny):
    Path("slow.py").write_text("""
import os, pathlib, time
def f(queries, responses):
    while pathlib.Path("run/labels.jsonl").exists():
        pathlib.Path("waiting").touch()
        time.sleep(0.1)
    return [0] * len(queries)
""")
    options = dict(labeler="browser", num_labels=5, initial_labels=2, retrainings=1, held_out_fraction=0)
    command = [ROOT / "train_policy_sentiment.py", *flags(tiny, judge="slow.py:f", resume=True, **options)]
    process = start(*command)
    try:
        page.goto(printed_address(process))
        for done in range(2):
            answer(page, f"{done} of 2 answered")
        finish_round(page)
        while not Path("waiting").exists():
            page.wait_for_timeout(50)
        process.kill()
        in_state(page, "stopped")
        Path("slow.py").write_text(Path("slow.py").read_text().replace("while ", "while len(queries) > 2 and "))
        process = start(*command)
        in_state(page, "training")
        expect(page.locator("#whole")).to_have_text("Whole run: 2 of 5 saved")
    finally:
        process.kill()


@pytest.mark.parametrize("then", [lambda page: page.reload(), lambda page: page.mouse.click(5, 5)])
def test_a_click_on_the_text_is_saved_at_once(page, address, then):
    begin_round(["q0", "q1"], CANDIDATES[:2])
    page.goto(address)
    ready(page, "q0")
    page.locator(".candidate span", has_text="c0").click()
    then(page)
    ready(page, "q1")
    assert serve()[0].answers == [2]


def test_cyrillic_keys_work_and_an_undo_before_any_answer_is_not_too_late(page, address):
    begin_round(["q0", "q1"], CANDIDATES[:2])
    page.goto(address)
    ready(page, "q0")
    page.locator("body").dispatch_event("keydown", {"key": "г", "code": "KeyU"})
    expect(page.locator("#notice")).to_have_text("There is no answer to undo yet.")
    ready(page)
    page.locator("body").dispatch_event("keydown", {"key": "ы", "code": "KeyS"})
    ready(page, "q1")
    assert serve()[0].answers == [None]


def test_on_a_phone_page_down_leaves_out_no_line(page, address):
    begin_round(["post " * 90], [["long " * 150] * 4])
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto(address)
    ready(page)
    uncovered = page.locator("#controls").bounding_box()["y"] - page.locator("#post").bounding_box()["height"]
    places = [0]
    for _ in range(6):
        page.keyboard.press("PageDown")
        page.wait_for_timeout(200)
        places.append(page.evaluate("scrollY"))
    assert 0 < max(after - before for before, after in itertools.pairwise(places)) < uncovered


def test_a_run_that_resumes_in_the_middle_of_a_round_says_so_and_counts_every_answer(page):
    Path("args.json").write_text(json.dumps({"num_labels": 200, "initial_labels": 80, "retrainings": 3}))
    Path("labels.jsonl").write_text('{"best": 1}\n' * 7)
    Path(".label_page.json").write_text(json.dumps({"answers": [[[6, "q"], 1], [[7, "q"], 2]]}))
    asking.reopen_page(Path())
    page.goto(serve()[1])
    in_state(page, "resuming")
    expect(page.locator("#counts")).to_have_text("Round 1 of 4: 8 of 80 answeredWhole run: 8 of 200 saved")


def test_skipping_every_item_is_not_all_done_and_a_resume_asks_again(page, tiny):
    words = flags(tiny, False, labeler="browser", num_labels=2, held_out_fraction=0, resume=True)
    process = start(ROOT / "train_reward_sentiment.py", *words)
    try:
        page.goto(printed_address(process))
        for done in range(2):
            answer(page, f"{done} of 2 answered", "s")
        finish_round(page)
        assert "--resume asks again" in finish(process, 2)
        page.wait_for_timeout(600)  # a poll that fails
        in_state(page, "unusable")
        process = start(ROOT / "train_reward_sentiment.py", *words)
        for done in range(2):
            answer(page, f"{done} of 2 answered")
        finish_round(page)
        finish(process)
    finally:
        process.kill()
    assert summary(Path("run"))["labels"]["trained"] == 2
