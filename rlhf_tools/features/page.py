"""Label samples yourself, on a page that only this computer can reach.

    accelerate launch train_policy_sentiment.py --labeler examples/label_in_browser.py:ask --num-labels 200

An answer can be undone until the next is given; until then it is kept beside the page's address, and then the script
gets it. A round's last answer has UNDO_SECONDS * LAST_ANSWER_FACTOR instead.
The environment variable LABEL_INSTRUCTIONS replaces the task's question, and LABEL_PORT chooses the port.
"""

import atexit
import functools
import json
import math
import os
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

UNDO_SECONDS = 3.0
LAST_ANSWER_FACTOR = 5
SECONDS_FOR_SLOW_TABS = 20  # for which a finished run stays, if an open tab does not know yet
QUESTIONS = {
    "sentiment": "Which continuation is the most positive?",
    "descriptiveness": "Which continuation is the most vividly descriptive?",
    "tldr": "Which is the best summary of the post?",
    "cnndm": "Which is the best summary of the article?",
}
PAGE = Path(__file__).with_suffix(".html").read_bytes()
# Lets a reload show the page, and so the end of the work, after the run has gone.
WORKER = b"""
addEventListener("install", (event) => event.waitUntil(caches.open("page").then((cache) => cache.add("./"))));
addEventListener("fetch", (event) => {
  if (event.request.mode === "navigate") event.respondWith(fetch(event.request).catch(() => caches.match("./")));
});
"""
WRONG_ADDRESS = b"This is not the labelling page. Open the whole address that the run has printed."
OPEN_DESKS: list["Desk"] = []


class Desk:
    """The current round of questions. The page and `ask` both use it, under the lock `changed`."""

    def __init__(self, record: Path | None = None) -> None:
        self.changed = threading.Condition()
        self.record = record  # keeps the address, so that an open tab finds a resumed run, and the last answer
        self.kept: dict[str, Any] = json.loads(record.read_text() or "{}") if record and record.exists() else {}
        self.round = 0
        # Each change makes a new turn, and the page must name the turn that it saw. A resumed run's come later.
        self.turn = time.time_ns() // 1000
        self.tabs: dict[str, bool] = {}  # whether each knows that the work is done
        self.close: Callable[[], None] = lambda: None
        self.begin([], [])

    def keep(self, **entries: Any) -> None:
        self.kept |= entries
        if self.record:
            partial = self.record.with_suffix(".partial")
            partial.touch(mode=0o600)
            partial.write_text(json.dumps(self.kept))
            partial.replace(self.record)

    def begin(self, queries: list[str], candidates: list[list[str]], run_info: dict[str, Any] | None = None) -> None:
        self.queries = queries
        self.candidates = candidates
        self.run = run_info or {}
        self.orders = [random.sample(range(len(group)), len(group)) for group in candidates]
        self.answers: list[int | None] = []
        self.saved = 0
        self.undo_until = 0.0
        self.round = self.run.get("round", self.round + bool(queries))
        self.turn += 1
        for item, answer in self.kept.get("answers", []):  # those that the script had not got when it was stopped
            if len(self.answers) < len(queries) and item == self.item(len(self.answers)):
                self.add(answer)

    def item(self, at: int) -> list[Any]:
        return [self.run.get("attempt"), self.run.get("saved", 0) + at, self.queries[at], *self.candidates[at]]

    def add(self, answer: int | None) -> None:
        self.answers.append(answer)
        is_last = len(self.answers) == len(self.queries)
        self.undo_until = time.monotonic() + UNDO_SECONDS * LAST_ANSWER_FACTOR if is_last else math.inf

    def confirmed(self) -> int:
        return len(self.answers) - (time.monotonic() < self.undo_until)

    def state(self) -> str:
        if len(self.answers) < len(self.queries):
            return "asking"
        if self.saved < len(self.queries):
            return "confirming"
        if self.run.get("usable", self.run.get("saved")) == 0 and set(self.answers) == {None}:
            return "drawing"  # nothing to learn from, so the script asks again
        return "done" if self.run.get("rounds") == self.round else "training"

    def quiet_seconds(self) -> int:
        """Since the run last wrote a log."""
        logs = self.record.parent.glob("*.jsonl") if self.record else ()
        with suppress(OSError):
            return int(time.time() - max((path.stat().st_mtime for path in logs), default=time.time()))
        return 0

    def view(self) -> dict[str, Any]:
        at = len(self.answers)
        settings = self.run.get("settings", {})
        total = self.run.get("round_size", len(self.queries))
        earlier = total - len(self.queries)  # answered before a resume
        saved = at if self.record else self.saved
        view = {
            "state": self.state(),
            "instructions": os.environ.get("LABEL_INSTRUCTIONS")
            or QUESTIONS.get(settings.get("task"), "Which is best?"),
            "turn": self.turn,
            "can_undo": self.confirmed() < at,
            "undo_seconds": math.ceil(self.undo_until - time.monotonic()) if self.undo_until < math.inf else None,
            "quiet_seconds": self.quiet_seconds(),
            "round": self.round,
            "rounds": self.run.get("rounds"),
            "answered": earlier + at,
            "saved": earlier + saved,
            "total": total,
            "run_saved": self.run.get("saved", 0) + saved,
            "run_total": settings.get("num_labels", total),
        }
        if at < len(self.queries):
            view["query"] = self.queries[at]
            view["candidates"] = [self.candidates[at][i] for i in self.orders[at]]
            view["cut"] = bool(self.run) and self.run["cut"][at]
        return view

    def submit(self, turn: Any, choice: Any) -> bool:
        at = len(self.answers)
        if turn != self.turn:
            return False
        if choice == "undo" and self.confirmed() < at:
            self.answers.pop()
            self.undo_until = 0.0
        elif choice == "finish" and self.state() == "confirming":
            self.undo_until = 0.0
        elif at < len(self.queries) and choice in ("skip", *map(str, range(len(self.orders[at])))):
            self.add(None if choice == "skip" else self.orders[at][int(choice)])
        else:
            return False
        self.keep(answers=[[self.item(at), self.answers[at]] for at in range(self.saved, len(self.answers))])
        self.turn += 1
        self.changed.notify_all()
        return True

    def wait_for_tabs(self) -> None:
        deadline = time.monotonic() + SECONDS_FOR_SLOW_TABS
        while self.state() == "done" and not all(self.tabs.values()) and time.monotonic() < deadline:
            time.sleep(0.05)


def listen(handler: type[BaseHTTPRequestHandler], last_port: int) -> ThreadingHTTPServer:
    if port := os.environ.get("LABEL_PORT"):
        try:
            return ThreadingHTTPServer(("127.0.0.1", int(port)), handler)
        except (OSError, ValueError, OverflowError) as error:
            raise OSError(
                f"cannot listen on port {port} ({error}). Set LABEL_PORT to a free one, or unset it"
            ) from None
    with suppress(OSError):
        return ThreadingHTTPServer(("127.0.0.1", last_port), handler)
    return ThreadingHTTPServer(("127.0.0.1", 0), handler)


@functools.cache
def serve(record: Path | None = None) -> tuple[Desk, str]:
    """One server for all rounds. Other web pages cannot use it, because they cannot guess the secret in its address."""
    while OPEN_DESKS:  # of an earlier run in this process
        OPEN_DESKS[-1].close()
    desk = Desk(record)
    secret = desk.kept.get("secret", secrets.token_urlsafe(16))

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status: int, body: bytes = b"", kind: str = "application/json") -> None:
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Frame-Options", "DENY")
            if status == 308:
                self.send_header("Location", f"/{secret}/")
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self) -> None:
            path, _, tab = self.path.partition("?")
            files = {f"/{secret}/": (PAGE, "text/html"), f"/{secret}/worker.js": (WORKER, "text/javascript")}
            if path in files:
                return self.reply(200, *files[path])
            if path != f"/{secret}/state":
                return self.reply(308) if path == f"/{secret}" else self.reply(403, WRONG_ADDRESS, "text/plain")
            with desk.changed:
                view = desk.view()
            self.reply(200, json.dumps(view).encode())
            desk.tabs = desk.tabs | {tab: view["state"] == "done"}

        def do_POST(self) -> None:
            own = f"http://{self.headers['Host']}"
            if self.path.startswith(f"/{secret}/closed?"):
                desk.tabs = desk.tabs | {self.path.partition("?")[2]: True}
                return self.reply(200)
            if self.path != f"/{secret}/answer" or self.headers.get("Origin", own) != own:
                return self.reply(403)
            try:
                answer = json.loads(self.rfile.read(min(abs(int(self.headers["Content-Length"])), 1000)))
                with desk.changed:
                    accepted, view = desk.submit(answer["turn"], answer["choice"]), desk.view()
            except (ValueError, TypeError, KeyError):
                return self.reply(400)
            self.reply(200 if accepted else 409, json.dumps(view).encode())

        def log_message(self, *_: Any) -> None:
            """Requests would break up the progress bars."""

    def close() -> None:
        server.shutdown()
        server.server_close()
        serve.cache_clear()
        OPEN_DESKS.remove(desk)
        atexit.unregister(desk.wait_for_tabs)
        desk.close = lambda: None

    server = listen(Handler, desk.kept.get("port", 0))
    desk.close = close
    desk.keep(port=server.server_port, secret=secret)
    OPEN_DESKS.append(desk)
    atexit.register(desk.wait_for_tabs)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return desk, f"http://127.0.0.1:{server.server_port}/{secret}/"


def ask(
    queries: list[str], candidates: list[list[str]], run_info: dict[str, Any] | None = None
) -> Iterator[int | None]:
    desk, address = serve(Path(run_info["settings"]["output_dir"], ".label_page.json")) if run_info else serve()
    with desk.changed:
        desk.begin(queries, candidates, run_info)
    print(f"\n{len(queries)} questions are waiting at {address}", flush=True)
    try:
        for index in range(len(queries)):
            with desk.changed:
                while desk.confirmed() <= index:
                    desk.changed.wait(0.1)
            yield desk.answers[index]
            desk.saved = index + 1  # the script asks for the next answer once it has written this one
    except BaseException:
        desk.close()  # in a notebook, the process lives on
        raise
