"""What matters on GPUs, as far as this machine can show it. benchmark/gpu_check.py runs these with TF32 on."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

import train_policy_sentiment as script
from helpers import PLANTED, ROOT, finish, flags, free_port, load, metrics, start, train
from rlhf_tools.commands.sweep import command as sweep
from rlhf_tools.commands.sweep import here as sweep_here
from rlhf_tools.speed import memory

QWEN_06B = dict(hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16)
QWEN_06B |= dict(num_key_value_heads=8, head_dim=128, vocab_size=151936, tie_word_embeddings=True)


@pytest.fixture
def matmul():
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


def test_the_default_precision_keeps_the_first_ratio_at_one(tiny):
    for row in metrics(train(tiny, lr=0)):
        assert abs(row["objective/kl"]) < 1e-2 and row["ppo/policy/approxkl"] < 1e-6 and not row["ppo/policy/clipfrac"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_first_update_of_one(tiny):
    command = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
    ]
    output = finish(start(*command, ROOT / "train_policy_sentiment.py", *flags(tiny, reward=f"{PLANTED}:vowels")))
    one = train(tiny, output_dir="one", reward=f"{PLANTED}:vowels")
    assert metrics(Path("run"))[0] == pytest.approx(metrics(one)[0], abs=2e-2) and "destroy_process_group" not in output


def test_heads_and_entropy_have_neither_autocast_nor_tf32(tiny, matmul, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    args, inputs = load(tiny)
    learner, tokens, seen = script.make_models(args, inputs, inputs.judge).learner, script.pad([[1, 2, 3]]), {}

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.shape in ((1, 2, 30), (1, 2, 1)):  # a head's
                seen.setdefault(result.shape, (matmul.fp32_precision, result.dtype))
            return result

    matmul.fp32_precision = "tf32"
    with script.accelerator().autocast(), Watching():
        _, entropy, _ = learner(tokens, 2)
    assert matmul.fp32_precision == "tf32"
    distributions = learner.policy(tokens, 2)[1]
    torch.testing.assert_close(entropy, -(distributions.exp() * distributions).sum(-1))
    assert seen[1, 2, 30] == ("ieee", torch.float32)


@pytest.mark.parametrize(
    ("config", "query_length", "response_length"),
    [
        (transformers.Qwen3Config(**QWEN_06B), 64, 24),
        (transformers.Qwen3Config(**QWEN_06B), 500, 75),
        (transformers.GPT2Config(), 64, 24),
    ],
)
def test_the_default_micro_batch_fits_24_gib_by_a_count_on_fake_tensors(config, query_length, response_length):
    length = query_length + response_length
    kept = {}

    def count(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes(), tensor
        return tensor

    with FakeTensorMode(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        rows = memory.rows_on_a_gpu(model, query_length, response_length, 24 * 2**30)
        mask = torch.ones(rows, 1, length, length, dtype=torch.bool)
        tokens = torch.zeros(rows, length, dtype=torch.long)
        logits = model(tokens, attention_mask=mask, logits_to_keep=response_length, use_cache=False).logits
        (logits / 0.7).log_softmax(-1).exp()
    weights = 4 * model.num_parameters()
    # Saved tensors include the policy's weights. Beside them: two more models, gradients, Adam and the backward pass.
    needed = sum(size for size, _ in kept.values()) + 5 * weights + 3 * 4 * logits.numel()
    assert 0.4 * 24 * 2**30 < needed < 0.9 * 24 * 2**30


def test_an_error_on_another_process_ends_both_and_a_cpus_group_is_closed_only_at_exit(tiny):
    Path("mine.py").write_text(f"""
import atexit, os, runpy, torch, transformers
def load(*_, **__):
    raise OSError("no room")
if os.environ["RANK"] == os.environ.get("FAILING"):
    transformers.AutoModelForCausalLM.from_pretrained = load
atexit.register(lambda: print("group at exit:", torch.distributed.is_initialized()))
try:
    runpy.run_path({script.__file__!r}, run_name="__main__")
finally:
    print("group left:", torch.distributed.is_initialized())
""")

    def pair(**environment):
        environment |= dict(ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        environment |= dict(
            MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path])
        )
        environment |= dict(OMP_NUM_THREADS="1")  # as a launcher sets it
        return [start("mine.py", *flags(tiny, resume=True), RANK=x, LOCAL_RANK=x, **environment) for x in "01"]

    first, second = pair(FAILING="1")
    output = finish(second, 2)
    finish(first, None)
    assert "no room" in output and "group left: True" in output and "group at exit: False" in output
    for output in map(finish, pair()):
        assert "group left: False" in output and not re.search(r"\wWarning|deprecated", output)


def test_a_sweep_gives_each_worker_its_gpus(monkeypatch):
    Path("show.py").write_text("import os, time\nprint(os.environ['CUDA_VISIBLE_DEVICES'])\ntime.sleep(1)\n")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    sweep.sweep(Path("show.py"), Path("out"), seeds=(1, 2), workers=2)
    assert {path.read_text() for path in Path("out").glob("*.log")} == {"4,5\n", "6,7\n"}
    assert sweep_here.gpu_shares(6) == ["4", "5", "6", "7", "4", "5"]


def test_a_slurm_job_with_several_gpus_starts_a_process_for_each(capsys):
    sweep.sweep(Path(script.__file__), Path("out"), seeds=(1,), slurm_partition="gpu", slurm_gpus=8, dry_run=True)
    assert "accelerate.commands.launch --multi_gpu --num_processes 8 " in capsys.readouterr().out


def test_a_users_own_choice_of_precision_stands(tiny, matmul, monkeypatch):
    matmul.fp32_precision = "ieee"
    seen, gae = [], script.gae
    monkeypatch.setattr(script, "gae", lambda *x: seen.append(torch.backends.cuda.matmul.fp32_precision) or gae(*x))
    train(tiny, total_episodes=8)
    assert set(seen) == {"ieee"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="accelerate scales the loss only on a GPU")
def test_a_step_that_fp16_skips_leaves_no_trace_and_its_scale_is_resumed(tiny, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    calls, gae = [], script.gae
    monkeypatch.setattr(script, "gae", lambda *x: calls.append(1) or gae(*x) * (torch.inf if len(calls) == 1 else 1))
    monkeypatch.setenv("FAULT_AT", "2")
    options = dict(reward=f"{PLANTED}:faulty_vowels", judge=..., total_episodes=32)
    with pytest.raises(SystemExit):
        train(tiny, **options)
    stopped = script.read_checkpoint(Path("run/checkpoints/last.pt"))["scaler"]
    folder = train(tiny, resume=True, **options)
    state = script.read_checkpoint(folder / "checkpoints/last.pt")
    adam = state["stages"]["ppo"]["optimizer"]
    assert adam["param_groups"][0]["steps"] == adam["state"][0]["step"] < 8
    assert state["scaler"]["scale"] <= stopped["scale"] < 2**16
    assert not re.search("Infinity|NaN", (folder / "metrics.jsonl").read_text())
