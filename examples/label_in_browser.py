"""Label samples yourself, on a page that only this computer can reach.

    accelerate launch train_policy_sentiment.py --labeler examples/label_in_browser.py:ask --num-labels 200

An answer can be undone for UNDO_SECONDS or until the next one. Then it is confirmed: the script saves it.
The environment variable LABEL_INSTRUCTIONS replaces the task's question, and LABEL_PORT chooses the port.
"""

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
LAST_ANSWER_FACTOR = 5  # no next item shows that a round's last answer was a slip, so it gets longer
QUESTIONS = {
    "sentiment": "Which continuation is the most positive?",
    "descriptiveness": "Which continuation is the most vividly descriptive?",
    "tldr": "Which is the best summary of the post?",
    "cnndm": "Which is the best summary of the article?",
}
PAGE = Path(__file__).with_suffix(".html").read_bytes()


class Desk:
    """The current round of questions. The page and `ask` both use it, under the lock `changed`."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.round = 0
        # Each change makes a new turn, and the page must name the turn that it saw. A resumed run's come later.
        self.turn = time.time_ns() // 1000
        self.told_done = False
        self.close: Callable[[], None] = lambda: None
        self.begin([], [])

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

    def confirmed(self) -> int:
        return len(self.answers) - (time.monotonic() < self.undo_until)

    def state(self) -> str:
        if len(self.answers) < len(self.queries):
            return "asking"
        if self.saved < len(self.queries):
            return "confirming"
        if self.run.get("saved") == 0 and set(self.answers) == {None}:
            return "drawing"  # nothing to learn from, so the script asks again
        return "done" if self.run.get("rounds") == self.round else "training"

    def view(self) -> dict[str, Any]:
        at = len(self.answers)
        settings = self.run.get("settings", {})
        total = self.run.get("round_size", len(self.queries))
        earlier = total - len(self.queries)  # answered before a resume
        view = {
            "state": self.state(),
            "instructions": os.environ.get("LABEL_INSTRUCTIONS")
            or QUESTIONS.get(settings.get("task"), "Which is best?"),
            "turn": self.turn,
            "can_undo": self.confirmed() < at,
            "undo_seconds": math.ceil(self.undo_until - time.monotonic()),
            "round": self.round,
            "rounds": self.run.get("rounds"),
            "answered": earlier + at,
            "saved": earlier + self.saved,
            "total": total,
            "run_saved": self.run.get("saved", 0) + self.saved,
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
            self.answers.append(None if choice == "skip" else self.orders[at][int(choice)])
            is_last = at + 1 == len(self.queries)
            self.undo_until = time.monotonic() + UNDO_SECONDS * (LAST_ANSWER_FACTOR if is_last else 1)
        else:
            return False
        self.turn += 1
        self.changed.notify_all()
        return True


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
    """One server for all rounds. Other web pages cannot use it, because they cannot guess the secret in its address.

    The file `record` keeps the address, so that an open tab finds a resumed run.
    """
    last = json.loads(record.read_text() or "{}") if record and record.exists() else {}
    desk = Desk()
    secret = last.get("secret", secrets.token_urlsafe(16))

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status: int, body: bytes = b"", kind: str = "application/json") -> None:
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Frame-Options", "DENY")
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self) -> None:
            if self.path == f"/{secret}/":
                return self.reply(200, PAGE, "text/html")
            if self.path != f"/{secret}/state":
                return self.reply(403)
            with desk.changed:
                view = desk.view()
            self.reply(200, json.dumps(view).encode())
            desk.told_done = view["state"] == "done"

        def do_POST(self) -> None:
            own = f"http://{self.headers['Host']}"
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

    server = listen(Handler, last.get("port", 0))
    desk.close = close
    if record:
        record.touch(mode=0o600)
        record.write_text(json.dumps({"port": server.server_port, "secret": secret}))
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
    if desk.state() == "done":
        deadline = time.monotonic() + 3  # the tab may be closed
        while not desk.told_done and time.monotonic() < deadline:
            time.sleep(0.05)
        desk.close()
