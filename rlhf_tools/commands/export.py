"""Save the policy in a run's last checkpoint as a model that transformers loads. The run may still be going.

rlhf-export runs/my-run my-policy
"""

from pathlib import Path

from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.commands.loaded_run import LoadedRun
from rlhf_tools.errors import UserError


def export_policy(run: Path, output_dir: Path, /) -> None:
    """Write the policy of RUN to OUTPUT_DIR, with any adapters merged. RUN is only read."""
    if output_dir.exists():
        raise UserError(f"{output_dir} already exists.")
    loaded = LoadedRun(run)
    if loaded.policy is None:
        raise UserError(f"{run} has no checkpoint with a policy in it.")
    loaded.script.save_policy(loaded.settings, loaded.codec, loaded.policy, output_dir)
    print(f"The policy after {loaded.policy_stage['step'] or len(loaded.metrics)} updates: {output_dir}")


def main() -> None:
    run_tool(export_policy)


if __name__ == "__main__":
    main()
