"""Save the policy in a run's last checkpoint as a model that transformers loads. The run may still be going.

rlhf-export runs/my-run my-policy
"""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import transformers

import train_policy_sentiment as script
from rlhf_tools.command_line import run_tool
from rlhf_tools.errors import UserError
from rlhf_tools.extras.old_runs import upgraded
from rlhf_tools.extras.recovery import is_whole


def last_policy(run: Path) -> tuple[int, dict[str, Any]]:
    """The number of updates, and the trained weights by their names in the policy."""
    for path in sorted(run.glob("checkpoints/*.pt"), reverse=True):
        if not is_whole(path):
            print(f"Warning: {path} is damaged. Going back to before it.")
            continue
        with script.blame(f"cannot load {path}"):
            state = script.read_checkpoint(path)
        if "ppo" in state:
            weights = state["ppo"]["weights"].items()
            return state["ppo"]["step"], {k.removeprefix("policy."): v for k, v in weights if k.startswith("policy.")}
    raise UserError(f"{run} has no checkpoint with a policy in it.")


def export_policy(run: Path, output_dir: Path, /) -> None:
    """Write the policy of RUN to OUTPUT_DIR, with any adapters merged. RUN is only read."""
    if output_dir.exists():
        raise UserError(f"{output_dir} already exists.")
    with script.blame(f"{run} is no run folder"):
        saved = upgraded(json.loads((run / "args.json").read_bytes()))
    updates, weights = last_policy(run)
    args = script.Args(**{entry.name: saved[entry.name] for entry in fields(script.Args) if entry.name in saved})
    if Path(where := saved.get("paths", {}).get("base_model", args.base_model)).exists():
        args.base_model = where
    script.set_up_process(args)
    codec = script.load_codec(args)
    with script.blame(f"the checkpoint does not fit {args.base_model}, as this script builds it"):
        model = script.load_pretrained(transformers.AutoModelForCausalLM, args.base_model)
        if args.lora_rank:
            model = script.extra("adapters").add_lora(model, vars(args), script.rng(args.seed, "torch lora"))
        policy = script.LanguageModel(model, None, args.temperature)
        for name, weight in weights.items():
            policy.get_parameter(name).data.copy_(weight)
    output_dir.parent.mkdir(parents=True, exist_ok=True)
    script.save_policy(args, codec, policy, output_dir)
    print(f"The policy after {updates} updates: {output_dir}")


def main() -> None:
    run_tool(export_policy)


if __name__ == "__main__":
    main()
