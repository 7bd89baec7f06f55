"""TRL's side of speed.py: runs FOLDER/job.json and writes the clock after each update to FOLDER/metrics.jsonl."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer


def main(folder: Path) -> None:
    job, on_gpu = json.loads((folder / "job.json").read_text()), torch.cuda.is_available()
    torch.set_num_threads(job["threads"])

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            row = {}
            if on_gpu:
                torch.cuda.synchronize()
                row["elapsed/peak_gpu_gib"] = torch.cuda.max_memory_allocated() / 2**30
            with (folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(row | {"elapsed/time": time.perf_counter()}), file=file)

    tokenizer = AutoTokenizer.from_pretrained(job["reward"], padding_side="left")  # it has a padding token
    policy, reference = (AutoModelForCausalLM.from_pretrained(job["base_model"]) for _ in range(2))
    reward, value = (AutoModelForSequenceClassification.from_pretrained(job["reward"]) for _ in range(2))
    policy.generation_config.eos_token_id = None  # every response has its full length, as ours do
    rows = job["micro_batch_size"] or job["batch_size"]
    config = PPOConfig(
        output_dir=str(folder),
        total_episodes=job["total_episodes"],
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=job["batch_size"] // rows,
        local_rollout_forward_batch_size=rows,
        num_ppo_epochs=job["ppo_epochs"],
        response_length=job["response_length"],
        temperature=0.7,
        learning_rate=1e-5,
        bf16=job["bf16"],
        tf32=on_gpu or None,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,  # on by default, and slower
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
    )
    queries = Dataset.from_dict({"input_ids": job["queries"]})
    PPOTrainer(
        config, tokenizer, policy, reference, reward, queries, value, eval_dataset=queries, callbacks=[Clock()]
    ).train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
