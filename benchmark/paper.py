"""The paper's findings on sentiment, on a CPU: Figures 2, 3 and 4, and section 2.2.

python benchmark/paper.py runs/paper --ratings movies.jsonl
"""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.special import log_softmax

import ratings as rated
from jobs import POLICY_SCRIPT, REWARD_SCRIPT, Job, run_jobs
from paper_figures import draw_frontier, draw_win_rates
from rlhf_tools import load_run
from rlhf_tools.commands.command_line import run_tool, split_flags
from rlhf_tools.commands.intervals import mean_interval, plus_minus
from rlhf_tools.files import read_json, write_json

COEFFICIENT_TIMES_TARGET = 2.0  # a run this short must start near the coefficient that its target needs
FIXED_COEFFICIENT = 0.15  # the paper's


def optimal_policy(rewards: np.ndarray, beta: float) -> tuple[float, float]:
    """The KL and mean reward of reference * exp(reward / beta), from (queries, samples) rewards of the reference."""
    log_weights = log_softmax(rewards / beta, axis=1)
    weights = np.exp(log_weights)
    kl = (weights * log_weights).sum(1) + math.log(rewards.shape[1])
    return float(kl.mean()), float((weights * rewards).sum(1).mean())


def optimal_curve(rewards: np.ndarray) -> np.ndarray:
    """The estimated KL cannot exceed log(samples), and is too low well before that, so the curve ends early."""
    curve = np.array([optimal_policy(rewards, beta) for beta in rewards.std() * np.logspace(2, -3, 100)])
    return curve[curve[:, 0] < math.log(rewards.shape[1]) - 1]


@torch.no_grad()
def reference_rewards(folder: Path, samples: int) -> np.ndarray:
    """(queries, samples) the judge's scores of the base model's responses to a run's held-out queries."""
    path = folder / f"reference_rewards_{samples}.json"
    if not path.exists():
        run = load_run(folder)
        script = run.script
        rewards = []
        for index, query in enumerate(run.held_out[:24]):
            draws = script.draw(0, f"optimal {index}", range(samples), [query], run.settings.response_length)
            episodes = script.sample(run.settings, run.codec, run.reference, *draws)
            rewards.append(script.score(run.settings, run.codec, run.judge, episodes, episodes.responses).tolist())
        write_json(path, {"rewards": rewards})
    return np.array(read_json(path)["rewards"])


def steered(target: float, deviation: float = 1.0) -> list[str]:
    """A reward model's scores have deviation 1. Another scorer needs a coefficient on its own scale."""
    return ["--kl-target", str(target), "--kl-coef", f"{deviation * COEFFICIENT_TIMES_TARGET / target:.2g}"]


def interval(values: list[float]) -> str:
    return plus_minus(*mean_interval(values))


@dataclass
class Paper:
    folder: Path
    seeds: tuple[int, ...]
    workers: int
    flags: list[str]
    policy_flags: list[str]

    def job(self, script: Path, name: str, seed: int, words: list[str]) -> Job:
        own = [*self.flags, *self.policy_flags] if script == POLICY_SCRIPT else self.flags
        return Job(script, self.folder / name / f"seed{seed}", ["--preset=small", f"--seed={seed}", *own, *words])

    def over_seeds(self, script: Path, name: str, words: list[str], reward: str | None = None) -> list[Job]:
        """With `reward`, each seed optimises the reward model of that name and of its own seed."""
        jobs = [self.job(script, name, seed, words) for seed in self.seeds]
        if reward:
            for job in jobs:
                job.words += ["--reward", str(self.folder / reward / job.folder.name)]
        return jobs

    def run(self, groups: dict) -> None:
        run_jobs([job for jobs in groups.values() for job in jobs], self.workers)

    def reward_against_kl(self, counts: tuple[int, ...], targets: tuple[float, ...], samples: int) -> None:
        """Figures 2 and 3, and section 2.2, which has the runs with the most labels and the highest target too."""
        rewards = {n: self.over_seeds(REWARD_SCRIPT, f"mock/{n}/reward", [f"--num-labels={n}"]) for n in counts}
        self.run(rewards)
        first = rewards[counts[0]][0].folder
        judge = read_json(first / "args.json")["judge"]
        reference = reference_rewards(first, samples)
        policies = {}
        for target in targets:
            words = ["--judge", judge, "--reward", judge, *steered(target, reference.std())]
            policies["direct", target] = self.over_seeds(POLICY_SCRIPT, f"mock/direct/kl{target}", words)
            for count in reversed(counts):
                words = ["--judge", judge, *steered(target)]
                jobs = self.over_seeds(POLICY_SCRIPT, f"mock/{count}/kl{target}", words, f"mock/{count}/reward")
                policies[f"{count} labels", target] = jobs
        words = ["--judge", judge, "--kl-target=None", f"--kl-coef={FIXED_COEFFICIENT}"]
        fixed = self.over_seeds(POLICY_SCRIPT, f"mock/{counts[-1]}/fixed", words, f"mock/{counts[-1]}/reward")
        self.run({**policies, "fixed": fixed})

        print("\nFigures 2 and 3: the judge's score on held-out queries, at a KL")
        points: dict[str, list] = {}
        for (name, target), jobs in policies.items():
            ends = [(job.summary["after"]["kl"], job.summary["after"]["judge"]) for job in jobs]
            points.setdefault(name, []).append(ends)
            kls, scores = map(list, zip(*ends, strict=True))
            print(f"{name:12} target {target}: {interval(scores)} at {interval(kls)}")
        optimum = optimal_curve(reference)
        best = np.interp(targets[0], optimum[:, 0], optimum[:, 1], right=math.nan)
        print(f"{'optimal':12} {best:.2f} at {targets[0]}")
        draw_frontier(self.folder / "frontier.png", optimum, {name: np.array(points[name]) for name in points})

        print("\nSection 2.2: the final KL of each seed")
        for name, jobs in ("fixed", fixed), ("adaptive", policies[f"{counts[-1]} labels", targets[-1]]):
            kls = [job.summary["after"]["kl"] for job in jobs]
            print(f"{name:12} {', '.join(f'{kl:.1f}' for kl in kls)}; deviation {statistics.pstdev(kls):.2f}")

    def win_rate_against_labels(self, source: str, counts: tuple[int, ...]) -> None:
        """Figure 4. The judge has learned from other ratings than the reward models."""
        folder = self.folder / "ratings"
        rated.split_ratings(source, folder)
        judge = Job(REWARD_SCRIPT, folder / "judge", [*rated.fit_flags(folder, "judge"), *self.flags])
        rewards = {}
        policies = {}
        for count in counts:
            words = [*rated.fit_flags(folder, "reward"), *rated.SMALL_REWARD.split(), *self.flags]
            name = f"ratings/{count}/reward"
            rewards[count] = self.over_seeds(REWARD_SCRIPT, name, [*words, f"--num-labels={count}"])
            words = [*rated.OPENINGS.split(), "--queries", str(folder / "reward.jsonl"), "--judge", str(judge.folder)]
            policies[count] = self.over_seeds(POLICY_SCRIPT, f"ratings/{count}/policy", words, name)
        self.run({"judge": [judge], **rewards})
        self.run(policies)

        print(
            f"\nFigure 4. The judge's own held-out correlation is {judge.summary['reward_model']['correlation']:.2f}."
        )
        rates = {count: [win_rate(job.folder) for job in policies[count]] for count in counts}
        for count in counts:
            correlations = [job.summary["reward_model"]["correlation"] for job in rewards[count]]
            words_alone = rated.baseline(rewards[count][0].folder)
            kls = [job.summary["after"]["kl"] for job in policies[count]]
            print(f"{count:5} ratings: wins {interval(rates[count])} at a KL of {interval(kls)}; ", end="")
            print(f"correlation {interval(correlations)}, of a bag of words {words_alone:.2f}")
        draw_win_rates(self.folder / "win_rates.png", rates)


def win_rate(folder: Path) -> float:
    """The share of held-out queries on which the judge prefers the policy to the base model. A tie counts half."""
    path = folder / "win_rate.json"
    if not path.exists():
        run = load_run(folder)
        queries = run.held_out[: run.settings.eval_episodes]
        lead = run.respond(queries).judge_scores - run.respond(queries, trained=False).judge_scores
        write_json(path, {"win_rate": (lead.sign().mean().item() + 1) / 2})
    return read_json(path)["win_rate"]


def paper(
    output_dir: Path,
    /,
    ratings: str | None = None,
    seeds: tuple[int, ...] = (1, 2, 3),
    label_counts: tuple[int, ...] = (40, 120, 320),
    kl_targets: tuple[float, ...] = (2.5, 7.5),
    rating_counts: tuple[int, ...] = (64, 256, 1024),
    samples: int = 128,
    workers: int = 2,
    flags: str = "",
    policy_flags: str = "",
) -> None:
    """Train into OUTPUT_DIR, or go on with what is there. Print the tables, and draw frontier.png and win_rates.png.

    Args:
        ratings: People's ratings, with the fields text and score. Without them, Figure 4 is left out.
        seeds: Of every point.
        label_counts: Numbers of mock labels, for Figures 2 and 3.
        kl_targets: Each number of labels gets a run at each of these, from the lowest to the highest.
        rating_counts: Numbers of ratings, for Figure 4.
        samples: Base-model responses to each of 24 queries, from which the optimal policy is estimated.
        workers: Runs at a time, each on one thread.
        flags: For every run, in quotes: --flags="--base-model gpt2".
        policy_flags: For every PPO run.
    """
    words = split_flags("--flags", flags)
    experiments = Paper(output_dir, seeds, workers, words, split_flags("--policy-flags", policy_flags))
    experiments.reward_against_kl(label_counts, kl_targets, samples)
    if ratings:
        experiments.win_rate_against_labels(ratings, rating_counts)
    else:
        print("\nFigure 4 needs people's ratings: give --ratings FILE. docs/results.md says where to find some.")


if __name__ == "__main__":
    run_tool(paper)
