"""Label samples yourself, on a page that only this computer can reach.

    accelerate launch train_policy_sentiment.py --labeler examples/label_in_browser.py:ask --num-labels 200

An answer can be undone for UNDO_SECONDS or until the next one. Then it is confirmed: the script saves it.
"""

import functools
import json
import os
import random
import secrets
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

UNDO_SECONDS = 3.0
PAGE = Path(__file__).with_suffix(".html").read_bytes()


class Desk:
    """The current round of questions. The page and `ask` both use it, under the lock `changed`."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.round = self.turn = 0  # each change makes a new turn, and the page must name the turn that it saw
        self.begin([], [])

    def begin(self, queries: list[str], candidates: list[list[str]]) -> None:
        self.queries, self.candidates = queries, candidates
        self.orders = [random.sample(range(len(group)), len(group)) for group in candidates]
        self.answers: list[int | None] = []
        self.saved, self.undo_until = 0, 0.0
        self.round += bool(queries)
        self.turn += 1

    def confirmed(self) -> int:
        return len(self.answers) - (time.monotonic() < self.undo_until)

    def view(self) -> dict[str, Any]:
        at = len(self.answers)
        view: dict[str, Any] = {"turn": self.turn, "round": self.round, "can_undo": self.confirmed() < at}
        if at < len(self.queries):
            view |= {"query": self.queries[at], "candidates": [self.candidates[at][i] for i in self.orders[at]]}
        return view | {"answered": at, "saved": self.saved, "total": len(self.queries)}

    def submit(self, turn: Any, choice: Any) -> bool:
        at = len(self.answers)
        if turn != self.turn:
            return False
        if choice == "undo" and self.confirmed() < at:
            self.answers.pop()
            self.undo_until = 0.0
        elif at < len(self.queries) and choice in ("skip", *map(str, range(len(self.orders[at])))):
            self.answers.append(None if choice == "skip" else self.orders[at][int(choice)])
            self.undo_until = time.monotonic() + UNDO_SECONDS
        else:
            return False
        self.turn += 1
        self.changed.notify_all()
        return True


@functools.cache
def serve() -> tuple[Desk, str]:
    """One server for all rounds. Other web pages cannot use it, because they cannot guess the secret in its address."""
    desk, secret = Desk(), secrets.token_urlsafe(16)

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

    server = ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("LABEL_PORT", 0))), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return desk, f"http://127.0.0.1:{server.server_port}/{secret}/"


def ask(queries: list[str], candidates: list[list[str]]) -> Iterator[int | None]:
    desk, address = serve()
    with desk.changed:
        desk.begin(queries, candidates)
    print(f"\n{len(queries)} questions are waiting at {address}", flush=True)
    for index in range(len(queries)):
        with desk.changed:
            while desk.confirmed() <= index:
                desk.changed.wait(0.1)
        yield desk.answers[index]
        desk.saved = index + 1  # the script asks for the next answer once it has written this one
