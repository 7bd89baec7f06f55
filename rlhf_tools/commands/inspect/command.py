"""Look inside a finished or stopped run: what its reward model gets wrong, and what its policy exploits.

rlhf-inspect runs/my-run
"""

from pathlib import Path

from rlhf_tools.commands.command_line import run_tool
from rlhf_tools.commands.inspect.policy_section import policy_section
from rlhf_tools.commands.inspect.reward_section import reward_section
from rlhf_tools.commands.loaded_run import LoadedRun
from rlhf_tools.commands.markup import html_list, html_page, paragraph
from rlhf_tools.errors import printable
from rlhf_tools.files import write_whole
from rlhf_tools.runs.findings import findings_of

NO_FINDING = "None of the usual faults shows in this run's numbers. Still, read the samples."


def inspect(run: Path, /) -> None:
    """Write RUN/inspect.html. Nothing else in RUN is changed, and nothing in it is executed."""
    loaded = LoadedRun(run)
    findings = findings_of(run, loaded.reward_results)
    state = "It has finished." if loaded.summary else "It has not finished; this is its last checkpoint."
    parts = [paragraph(printable(f"Seed {loaded.settings.seed}, base model {loaded.settings.base_model}. {state}"))]
    parts.append(f'<div class="findings"><h3>Findings</h3>{html_list(findings or [NO_FINDING])}</div>')
    parts += reward_section(loaded)
    if "total_episodes" in loaded.record:
        parts += policy_section(loaded)
    write_whole(run / "inspect.html", html_page(f"Inside {run}", parts))
    for finding in findings:
        print(f"Finding: {finding}")
    print(f"Page: {run / 'inspect.html'}")


def main() -> None:
    run_tool(inspect)


if __name__ == "__main__":
    main()
