"""TRL's side of speed.py: runs FOLDER/job.json and writes the clock after each update to FOLDER/metrics.jsonl."""

import json
import time
from pathlib import Path
from typing import Any

import torch
import tyro
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

Job = dict[str, Any]
GROUP_SIZE = 8


def ppo_trainer(job: Job, settings: Job, tokenizer: Any, policy: Any, reward: Any) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if job.get("program") == "trl-lora" else None
    reference = None if lora else AutoModelForCausalLM.from_pretrained(job["base_model"])
    value = AutoModelForSequenceClassification.from_pretrained(job["reward"])
    config = PPOConfig(
        **settings,
        total_episodes=job["total_episodes"],
        local_rollout_forward_batch_size=settings["per_device_train_batch_size"],
        num_ppo_epochs=job["ppo_epochs"],
        response_length=job["response_length"],
        num_sample_generations=0,
    )
    queries = Dataset.from_dict({"input_ids": job["queries"]})
    return PPOTrainer(
        config, tokenizer, policy, reference, reward, queries, value, eval_dataset=queries, peft_config=lora
    )


def grpo_trainer(job: Job, settings: Job, tokenizer: Any, policy: Any, reward: Any) -> Any:
    """It takes text, and random tokens do not survive that, so a prompt here is the JSON of its tokens."""
    from trl import GRPOConfig, GRPOTrainer

    @torch.no_grad()
    def score(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        rows = [json.loads(prompt) + ids for prompt, ids in zip(prompts, completion_ids, strict=True)]
        batch = tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
        return reward.to(policy.device)(**batch.to(policy.device)).logits[:, 0].tolist()

    config = GRPOConfig(
        **settings,
        max_steps=job["total_episodes"] // job["batch_size"] * job["ppo_epochs"],
        num_iterations=job["ppo_epochs"],
        num_generations=GROUP_SIZE,
        beta=0.04,
        max_completion_length=job["response_length"],
        generation_kwargs={"min_new_tokens": job["response_length"]},
        shuffle_dataset=False,
        disable_dropout=True,
    )
    queries = Dataset.from_dict({"prompt": list(map(json.dumps, job["queries"][::GROUP_SIZE]))})
    trainer = GRPOTrainer(
        policy, score, config, queries, processing_class=AutoTokenizer.from_pretrained(job["base_model"])
    )
    trainer._tokenize_prompts = lambda prompts: (list(map(json.loads, prompts)), None, {})  # type: ignore[method-assign]
    return trainer


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    on_gpu = torch.cuda.is_available()
    is_grpo = job.get("program") == "trl-grpo"
    torch.set_num_threads(job["threads"])

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if is_grpo and state.global_step % job["ppo_epochs"]:  # it counts each epoch as a step
                return
            row = {}
            if on_gpu:
                torch.cuda.synchronize()
                row["elapsed/peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(row | {"elapsed/time": time.perf_counter()}), file=file)

    tokenizer = AutoTokenizer.from_pretrained(job["reward"], padding_side="left")  # it has a padding token
    policy = AutoModelForCausalLM.from_pretrained(job["base_model"])
    reward = AutoModelForSequenceClassification.from_pretrained(job["reward"])
    if not is_grpo:
        policy.generation_config.eos_token_id = None  # every response has its full length, as ours do
    rows = job["micro_batch_size"] or job["batch_size"]
    settings = dict(
        output_dir=str(folder),
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=job["batch_size"] // rows,
        temperature=0.7,
        learning_rate=1e-5,
        bf16=job["bf16"],
        fp16=job.get("fp16", False),
        tf32=on_gpu or None,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,  # on by default, and slower
        save_strategy="no",
        report_to="none",
    )
    trainer = (grpo_trainer if is_grpo else ppo_trainer)(job, settings, tokenizer, policy, reward)
    trainer.add_callback(Clock())
    trainer.train()


def from_command_line(folder: Path, /) -> None:
    """Run FOLDER/job.json with TRL, which the `trl` extra installs."""
    main(folder)


if __name__ == "__main__":
    tyro.cli(from_command_line)
