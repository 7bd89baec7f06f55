"""Records what a release offers and what it writes, for test_released.py. Run it once per release:

git worktree add ../release 1c6e57a && python tests/released/record.py ../release tests/released/1c6e57a

What the output folder has already is left as it is.
"""

import ast
import contextlib
import dataclasses
import importlib.util
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

COMMON = "--preset small --base-model model --queries queries.jsonl --query-length 6 --response-length 6 --threads 1 "
COMMON += "--truncate-after 2 --reward-batch-size 4 --reward-lr 1e-3 --normalize-samples 16 --save-interval 2 "
COMMON += "--held-out-fraction 0.3 "
PPO = "--judge planted.py:vowels --num-labels 24 --batch-size 8 --total-episodes 48 --ppo-epochs 2 --lr 1e-3 "
PPO += "--eval-episodes 8 --kl-target 0.1 --kl-horizon 50 "
# The script, its flags, and the function at whose n-th call it is stopped.
RUNS = {
    "reward": ("train_reward_tldr", "--labels labels.jsonl --trainable-layers None", "reward_step", 4),
    "ppo": ("train_policy_sentiment", PPO + "--trainable-layers None --separate-critic", "ppo_update", 4),
    "online": (
        "train_policy_sentiment",
        PPO + "--trainable-layers 1 --initial-labels 12 --retrainings 2",
        "reward_step",
        7,
    ),
    "gaps": ("train_reward_sentiment", "--labels gaps.csv --trainable-layers None", "reward_step", 4),
}
ENDING = "--stop-at-eos --response-length 12 --temperature 1.5 --trainable-layers 1 "
CHAT = ENDING + "--chat --base-model chat --query-length 16 "
# Those that 6b46faa has no flags for.
LATER_RUNS = {
    "lora": ("train_policy_sentiment", PPO + "--lora-rank 2 --eval-interval 2", "ppo_update", 4),
    "ending": ("train_policy_tldr", PPO + ENDING + "--critic-from-reward", "ppo_update", 4),
    "chat": ("train_policy_sentiment", PPO + CHAT + "--initial-labels 12 --retrainings 2", "ppo_update", 3),
    "system": ("train_reward_sentiment", CHAT + "--labels system.jsonl", "reward_step", 4),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }} {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a {% endif %}"
)


def runs_of(release):
    return RUNS if release == "6b46faa" else RUNS | LATER_RUNS


def parameters(function):
    """Each parameter's name, whether it may be given by position, and whether it is required."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind != p.KEYWORD_ONLY, p.default is p.empty] for p in found]


def interface(module):
    names = {}
    for node in ast.parse(Path(module.__file__).read_text()).body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = parameters(getattr(module, node.name))
        elif isinstance(node, ast.ClassDef):
            owner = getattr(module, node.name)
            names[node.name] = parameters(owner) if dataclasses.is_dataclass(owner) else None
            for method in (part.name for part in node.body if isinstance(part, ast.FunctionDef)):
                member = getattr(owner, method)
                if method != "__post_init__":
                    names[f"{node.name}.{method}"] = parameters(member) if callable(member) else None
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = None
    return names


def preset_values(module):
    pairs = [(task, preset) for task in module.Task.__args__ for preset in ("paper", "small")]
    return {" ".join(pair): dataclasses.asdict(module.default_args(*pair)) for pair in pairs}


def stop_at(module, name, number):
    calls, original = [], getattr(module, name)

    def function(*arguments):
        calls.append(1)
        if len(calls) == number:
            setattr(module, name, original)
            raise KeyboardInterrupt
        return original(*arguments)

    setattr(module, name, function)


def record_interface(release):
    files = [*release.glob("train_*.py"), *release.glob("benchmark/*.py"), *release.glob("examples/*.py")]
    files = [path for path in files if path.stem != "speed_trl" or importlib.util.find_spec("trl")]
    modules = {str(path.relative_to(release)): __import__(path.stem) for path in sorted(files)}
    found = {name: {"names": interface(module)} for name, module in modules.items()}
    for name, module in modules.items():
        if name.startswith("train_"):
            found[name]["presets"] = preset_values(module)
        if '__name__ == "__main__"' in (release / name).read_text() and "speed_trl" not in name:
            usage = subprocess.check_output([sys.executable, release / name, "--help"], text=True)
            found[name]["flags"] = sorted(set(re.findall(r"(?m)(?:^\W |, )(--[a-z][a-z0-9-]*)", usage)))
    Path("interface.json").write_text(json.dumps(found) + "\n")


def write_inputs(release, chat):
    from transformers import AutoTokenizer

    from helpers import make_model, write_rows

    sizes = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, max_position_embeddings=48)
    if not Path("model").exists():
        make_model(Path("model"), **sizes)
        queries = [json.loads(line)["query"] for line in Path("model/queries.jsonl").read_text().splitlines()[:40]]
        Path("model/queries.jsonl").unlink()
        write_rows("queries.jsonl", [{"query": query} for query in queries])
        write_rows("labels.jsonl", [{"prompt": query, "chosen": " a" + query, "rejected": " z"} for query in queries])
        shutil.copy(release / "tests/planted.py", "planted.py")
    queries = [json.loads(line)["query"] for line in Path("queries.jsonl").read_text().splitlines()]
    lines = [f"{query * bool((n + 1) % 4)},a{query},z\n" for n, query in enumerate(queries)]
    Path("gaps.csv").write_text("prompt,chosen,rejected\n" + "".join(lines))
    if chat and not Path("chat").exists():
        tokenizer = AutoTokenizer.from_pretrained("model")
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
        tokenizer.chat_template = TEMPLATE
        make_model(Path("chat"), vocab_size=len(tokenizer), **sizes)
        Path("chat/queries.jsonl").unlink()
        tokenizer.save_pretrained("chat")
        rows = [
            {"system": "hi", "prompt": query, "chosen": query + " a", "rejected": query + " z"} for query in queries
        ]
        write_rows("system.jsonl", rows)


def record_run(name, script, flags, function, number):
    module, words = __import__(script), (COMMON + flags).split()
    module.main([*words, "--output-dir", f"finished/{name}"])
    shutil.rmtree(f"finished/{name}/checkpoints")
    stop_at(module, function, number)
    with contextlib.suppress(SystemExit):
        module.main([*words, "--output-dir", f"stopped/{name}"])
    for older in sorted(Path(f"stopped/{name}/checkpoints").iterdir())[:-1]:
        older.unlink()


def record(release, output):
    sys.path[:0] = [str(release / folder) for folder in ("", "benchmark", "examples", "tests")]
    output.mkdir(exist_ok=True)
    os.chdir(output)
    if not Path("interface.json").exists():
        record_interface(release)
    write_inputs(release, chat="chat" in runs_of(output.name))
    for name, run in runs_of(output.name).items():
        if not Path("finished", name).exists():
            record_run(name, *run)
    for pattern in ".lock", "script.py", "curves.png", "__pycache__", "code":  # large, and of no use to the tests
        for path in list(Path().rglob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for path in Path().rglob("*.json"):
        path.write_text(path.read_text().replace(f"{output}/", "").replace(f"{release}/", ""))


if __name__ == "__main__":
    record(*(Path(word).resolve() for word in sys.argv[1:]))
