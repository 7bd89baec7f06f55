"""Time our training script and TRL's trainers in turn, on the same work, each in a process of its own.

python benchmark/speed.py --programs trl ours separate-critic plain top-2 trl-lora lora trl-grpo grpo
python benchmark/speed.py --stage reward --shape tldr
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
import tyro
from tokenizers import Tokenizer, models, pre_tokenizers

import train_policy_sentiment as script
from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.errors import UserError
from rlhf_tools.speed.layers import cpu_matmul
from rlhf_tools.speed.process import tuned

ROOT = Path(__file__).resolve().parents[1]
Program = Literal["ours", "trl", "separate-critic", "top-2", "plain", "lora", "grpo", "trl-lora", "trl-grpo"]
VARIANTS = {"ours": [], "separate-critic": ["--separate-critic"], "top-2": ["--trainable-layers", "2"], "plain": []}
VARIANTS |= {"lora": ["--lora-rank", "8"], "grpo": ["--group-size", "8", "--kl-coef", "0.04"]}
# `plain` is the script as it runs alone: a name that sys.modules maps to None cannot be imported.
THEN_THE_SCRIPT = f"; import runpy; runpy.run_path({script.__file__!r}, run_name='__main__')"
PLAIN = "import sys; sys.modules['rlhf_tools'] = None" + THEN_THE_SCRIPT
WITHOUT = {
    "onednn": "from rlhf_tools.speed import layers; layers.prefers_onednn = lambda: False",
    "tf32-head": "from rlhf_tools.speed import layers; layers.head_precision = lambda: 'ieee'",
    "decode-graph": "from rlhf_tools.speed import compiling; compiling.compiled = lambda step, _: step",
    "compiled-blocks": "from rlhf_tools.speed import compiling; compiling.compile_blocks = lambda *_: None",
}
# Shortest, commonest and longest query (43 and 317 tokens on average), and the response length.
SHAPES = {"sentiment": (1, 64, 64, 24), "tldr": (100, 350, 500, 75)}


@dataclass
class Workload:
    """GPT-2 with every layer trained, and a GPT-2 reward model, on queries of random tokens."""

    stage: Literal["ppo", "reward"] = "ppo"
    """The reward stage is timed against one pass per response, because TRL has no best-of-4 trainer."""
    shape: Literal["sentiment", "tldr"] = "sentiment"
    """The lengths of queries and responses."""
    programs: tuple[Program, ...] = ("ours", "trl")
    """What to time. Ratios are against trl, or trl-NAME where there is one, which need the `trl` extra."""
    batch_size: int = 16
    """Episodes per update, or labels per step."""
    ppo_epochs: int = 4
    """Passes over each batch."""
    updates: int = 3
    """Timed updates, after one to warm up."""
    micro_batch_size: int | None = None
    """For both programs. None: our default, and for TRL the whole batch."""
    random_weights: bool = False
    """Download nothing. The work is the same."""
    bf16: bool = False
    """Mixed precision."""
    compile: bool = False
    """Pass --compile to our script."""
    base_model: str = "openai-community/gpt2"
    """A model of the GPT-2 family."""
    fp16: bool = False
    """Mixed precision with loss scaling."""
    tiny: bool = False
    """With --random-weights, one narrow block: for trying the tool itself."""
    without: Literal["onednn", "tf32-head", "decode-graph", "compiled-blocks"] | None = None
    """Turn off one of the package's speed-ups, to see what it gives. The first is for CPUs, the rest for GPUs."""


def make_base_model(folder: Path, tiny: bool = False) -> str:
    vocabulary = {f"w{index}": index for index in range(50257) if index not in (13, 50256)}
    words = Tokenizer(models.WordLevel(vocabulary | {".": 13, "<|endoftext|>": 50256}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|endoftext|>").save_pretrained(folder)
    config = transformers.GPT2Config(n_layer=1, n_embd=12) if tiny else transformers.GPT2Config()
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def matrix_rate(tiny: bool = False) -> float:
    """The best FLOP/s that this device reaches on a large product, in the precision of the run."""
    size = 128 if tiny else 8192 if torch.cuda.is_available() else 1536
    matrix = torch.randn(size, size, device=script.device())
    multiply = cpu_matmul if matrix.is_cpu and not script.accelerator().native_amp else torch.matmul
    times = []
    with script.accelerator().autocast():
        for _ in range(20):
            started = script.clock()
            multiply(matrix, matrix)
            times.append(script.clock() - started)
    return 2 * size**3 / min(times)


def needed_flops(args: script.Args, config: Any, query_tokens: float) -> float:
    """Per episode, without padding or attention: sampling, reference, reward model, and three passes per epoch."""
    blocks = 12 * config.num_hidden_layers * config.hidden_size**2 * (query_tokens + args.response_length)
    output = config.vocab_size * config.hidden_size * args.response_length
    return 2 * ((3 + 3 * args.ppo_epochs) * blocks + (2 + 3 * args.ppo_epochs) * output)


def run_process(command: list[Any], log: Path) -> float:
    """Returns the peak resident memory in GiB."""
    # A process starts with its parent's peak, so a small one stands in between.
    measure = "import resource as r,subprocess as s,sys;c=s.call(sys.argv[1:]);print(r.getrusage(-1)[2]);sys.exit(c)"
    with log.open("w") as file:
        code = subprocess.call(
            [sys.executable, "-c", measure, sys.executable, *map(str, command)], stdout=file, stderr=file
        )
    if code:
        raise UserError(f"{command[0]} failed:\n{log.read_text()[-2000:]}")
    return int(log.read_text().split()[-1]) / (2**30 if sys.platform == "darwin" else 2**20)


def time_ppo(work: Workload, args: script.Args, inputs: script.Inputs, folder: Path) -> list[script.Row]:
    """Returns the metrics of the last program's timed updates."""
    episodes = range((work.updates + 1) * work.batch_size)
    queries = [list(query.tokens) for query in script.draw(args.seed, "episode", episodes, inputs.queries, 1)[0]]
    mean_length = statistics.mean(map(len, queries[work.batch_size :]))
    flops = work.batch_size * needed_flops(args, inputs.base.model.config, mean_length)
    reward_model = script.RewardModel(inputs.base.body, script.rng(1, "head"))
    script.save_reward_model(args, inputs.codec, reward_model, folder / "reward")
    common = dict(base_model=args.base_model, reward=str(folder / "reward"), total_episodes=len(episodes))
    common |= dict(batch_size=work.batch_size, ppo_epochs=work.ppo_epochs, micro_batch_size=work.micro_batch_size)
    common |= dict(response_length=args.response_length)
    ours = common | dict(preset="paper", queries=folder / "queries.json", query_length=args.query_length, end_text=None)
    ours |= dict(start_text=None, truncate_text=None, held_out_fraction=0)
    flags = [word for name, value in ours.items() for word in ("--" + name.replace("_", "-"), value)]
    rate, seconds = matrix_rate(work.tiny), {}
    print(f"Queries of {mean_length:.0f} tokens on average. Matrix rate {rate / 1e9:.0f} GFLOP/s.")
    for program in sorted(work.programs, key=lambda name: not name.startswith("trl")):
        output = folder / program
        if program.startswith("trl"):
            output.mkdir()
            job = common | dict(queries=queries, bf16=work.bf16, fp16=work.fp16, program=program)
            job |= dict(threads=torch.get_num_threads())
            (output / "job.json").write_text(json.dumps(job))
            command: list[Any] = [ROOT / "benchmark/speed_trl.py", output]
        else:
            variant = VARIANTS[program] + ["--compile"] * work.compile + ["--threads", str(torch.get_num_threads())]
            starts: dict[str, list[Any]] = {"plain": ["-c", PLAIN], "grpo": [ROOT / "examples/grpo.py"]}
            if work.without:
                starts[program] = ["-c", WITHOUT[work.without] + THEN_THE_SCRIPT]
            command = [*starts.get(program, [script.__file__]), *flags, *variant, "--output-dir", output]
        memory = run_process(command, folder / "log")
        rows = script.read_jsonl(output / "metrics.jsonl")
        seconds[program] = times = np.diff([row["elapsed/time"] for row in rows])
        line = f"{program:16}{times.mean():7.2f} s per update ({times.min():.2f} to {times.max():.2f}), "
        line += f"{work.batch_size / times.mean():.2f} episodes/s, peak {memory:.2f} GiB"
        if rows[-1].get("elapsed/peak_gpu_gib"):
            line += f" and {rows[-1]['elapsed/peak_gpu_gib']:.2f} GiB on the GPU"
        if program in ("ours", "trl"):
            line += f", {flops / times.mean() / rate:.0%} of the matrix rate"
        if not program.startswith("trl"):
            for phase in "sampling", "scoring", "training":
                line += f", {phase} {statistics.mean(row[f'elapsed/time_{phase}'] for row in rows[1:]):.2f} s"
            peer = f"trl-{program}" if program in ("lora", "grpo") else "trl"
            line += ratio(seconds[peer], times, "TRL") if peer in seconds else ""
        print(line, flush=True)
        shutil.rmtree(output)
    return rows[1:]


def ratio(slow: np.ndarray, fast: np.ndarray, name: str) -> str:
    """With the spread from the worst to the best pairing of updates."""
    worst, best = slow.min() / fast.max(), slow.max() / fast.min()
    return f"; {slow.mean() / fast.mean():.2f} times {name} ({worst:.2f} to {best:.2f})"


def time_reward(work: Workload, args: script.Args, inputs: script.Inputs) -> None:
    """At full length, best of 4."""
    tokens = script.rng(1, "labels").integers(100, size=(work.batch_size, 5, args.query_length)).tolist()
    shared = [
        script.Label("best", script.Query(query, ""), [row[: args.response_length] for row in rest], 0)
        for query, *rest in tokens
    ]
    separate = [script.Label("score", label.query, [response], 0) for label in shared for response in label.responses]
    model = script.RewardModel(inputs.base.body, script.rng(1, "head"))
    optimizer, seconds = script.make_adam(model), []
    for _ in range(work.updates + 1):
        for batch in separate, shared:
            started = script.clock()
            script.reward_step(args, model, optimizer, batch, 1e-6)
            seconds.append(script.clock() - started)
    slow, fast = np.array(seconds[2::2]), np.array(seconds[3::2])
    print(f"separate passes {work.batch_size / slow.mean():.3f} labels/s")
    print(f"shared query    {work.batch_size / fast.mean():.3f} labels/s{ratio(slow, fast, 'as fast')}")


def measure(work: Workload) -> list[script.Row]:
    if min(work.updates, work.batch_size, len(work.programs)) < 1:
        raise UserError("--updates and --batch-size must be at least 1, and --programs not empty.")
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if work.bf16 else "fp16" if work.fp16 else "no"
    shortest, commonest, longest, response_length = SHAPES[work.shape]
    args = script.Args(query_length=longest, response_length=response_length, ppo_epochs=work.ppo_epochs)
    with tuned([], script.accelerator.cache_clear), tempfile.TemporaryDirectory() as folder:
        script.set_up_process(args)
        base_model = make_base_model(Path(folder, "base"), work.tiny) if work.random_weights else work.base_model
        args = replace(args, base_model=base_model, micro_batch_size=work.micro_batch_size)
        base = script.load_language_model(args, base_model)
        generator = script.rng(1, "queries")
        lengths = generator.triangular(shortest, commonest, longest, 1000).round().astype(int)
        pool = [generator.integers(base.model.config.vocab_size - 1, size=length).tolist() for length in lengths]
        codec = script.load_codec(args, base.model)
        # Token ids would need GPT-2's tokenizer, from the Hub. The made-up one gives every text back exactly.
        rows = [{"query": codec.decode(tokens) if work.random_weights else tokens} for tokens in pool]
        Path(folder, "queries.json").write_text(json.dumps(rows))
        entries = script.drawn_queries(args, [script.check_row(args, row, labelled=False) for row in rows])
        queries = script.make_queries(args, codec, entries)  # in a run's order
        inputs = script.Inputs(codec, base, script.Data({}, [], queries), queries, [], {})
        print(f"{work}\nDevice {script.device()}, {torch.get_num_threads()} threads.")
        if work.stage == "ppo":
            return time_ppo(work, args, inputs, Path(folder))
        time_reward(work, args, inputs)
        return []


def speed(work: tyro.conf.OmitArgPrefixes[Workload]) -> None:
    measure(work)


if __name__ == "__main__":
    run_tool(speed)
