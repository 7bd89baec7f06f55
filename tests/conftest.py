import gc
import importlib
import os
import shutil
import sys

import pytest
import torch
from accelerate.state import AcceleratorState
from hypothesis import settings

import sync_scripts
from helpers import FAMILIES, make_model

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TOKENIZERS_PARALLELISM": "false"}
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}  # threads that spin slow the other workers down
if not os.environ.get("TEST_TF32"):  # on a GPU, the tolerances need true fp32; test_gpus.py allows for TF32
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # a full collection walks through all of torch and transformers


def pytest_collection_modifyitems(items):
    # These take a minute each. At the end, they would leave the other workers idle.
    items.sort(key=lambda item: item.path.name != "test_tools.py")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {family: make_model(folder / family, family) for family in FAMILIES}


@pytest.fixture(scope="session")
def tiny(models):
    return models["gpt2"]


@pytest.fixture(scope="module")  # no wider, because Playwright occupies the thread's event loop
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Drawing takes longer than a tiny run's training. The tests that start real processes do draw.
    monkeypatch.setattr("rlhf_tools.runs.plots.plot_curves", lambda folder: None)
    assets = tmp_path_factory.mktemp("assets")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(assets))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(assets))
    for name in sync_scripts.SCRIPTS:
        module = importlib.import_module(name.removesuffix(".py"))
        module.accelerator.cache_clear()
    AcceleratorState._reset_state()  # it holds the precision of the test before
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in "mine", "planted", "f", "clipped":  # function files that a test has loaded outside of main()
        sys.modules.pop(name, None)
