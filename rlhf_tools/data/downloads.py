"""Fetching a URL: with a progress bar, a time-out, further attempts, and a mirror for OpenAI's labels."""

import hashlib
import http.client
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import huggingface_hub
from tqdm import tqdm

from rlhf_tools.errors import UserError
from rlhf_tools.files import write_whole

OPENAI_LABELS = "https://openaipublic.blob.core.windows.net/lm-human-preferences/labels"
LABELS_MIRROR = "https://huggingface.co/datasets/vwxyzjn/lm-human-preferences/resolve/main"
SECONDS_OF_SILENCE = 30
PAUSES = (0, 1, 2)  # seconds before each attempt


def fetch(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=SECONDS_OF_SILENCE) as response:
        size = response.length
        with tqdm.wrapattr(response, "read", size, desc="Downloading", delay=1) as stream:
            content = b"".join(iter(lambda: stream.read(2**20), b""))
    if size not in (None, len(content)):
        raise OSError("the download broke off")
    return content


def fetch_patiently(url: str) -> bytes:
    for pause in PAUSES:
        time.sleep(pause)
        try:
            return fetch(url)
        except (OSError, http.client.HTTPException) as error:
            fault = error
            if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404):
                break
    if url.startswith(OPENAI_LABELS):
        print(f"OpenAI's server fails with {fault}. Trying the mirror on the Hub.")
        return fetch_patiently(url.replace(OPENAI_LABELS, LABELS_MIRROR))
    raise UserError(f"cannot be fetched: {fault}. The flag also takes a local file, and --preset small needs none.")


def download(url: str) -> str:
    """The path of a copy. OpenAI's labels never change, so they are fetched once. Any other file is fetched anew."""
    folder = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "rlhf-reference", "downloads")
    suffixes = "".join(Path(urllib.parse.urlsplit(url).path).suffixes[-2:])
    path = folder / (hashlib.sha256(url.encode()).hexdigest()[:16] + suffixes)
    if not url.startswith(OPENAI_LABELS) or not path.exists():
        content = fetch_patiently(url)
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
    return str(path)
