"""Records the losses and gradients of TRL's RLOO, GRPO and DPO trainers, for test_examples.py.

pip install ".[trl]" && PYTHONPATH=.:examples:tests python tests/trl_losses/record.py
"""

import copy
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from helpers import make_model

RECORDED = Path(__file__).with_name("recorded.safetensors")
SIZES = dict(hidden_size=8, num_hidden_layers=1, intermediate_size=8, head_dim=4, attention_dropout=0.0)
QUERIES = ["abc"] * 4 + ["hello"] * 4
RESPONSES = ["a", "the e", "xyz", "oo", "uvw", "i", "no no", "be"]  # each is followed by end-of-text
SCORES = [0.5, 2.0, -1.0, 0.0, 3.0, 3.5, -2.0, 1.0]
BETA = 0.3


def main():
    import datasets
    import transformers
    import trl

    folder = make_model(Path(tempfile.mkdtemp()), "llama", **SIZES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    # The policy that sampled has left the reference, and the one in training has left that, far enough to be clipped.
    stages = {"reference": transformers.AutoModelForCausalLM.from_pretrained(folder)}
    for name, before in ("old", "reference"), ("new", "old"):
        stages[name] = copy.deepcopy(stages[before])
        for weight in stages[name].parameters():
            weight.data += 0.03 * torch.randn_like(weight)
    tensors = {f"{name}/{key}": value for name, model in stages.items() for key, value in model.state_dict().items()}
    common = dict(output_dir=folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")
    common |= dict(beta=BETA, per_device_train_batch_size=8)
    completions = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in RESPONSES]

    def keep(name, loss, model):
        loss.backward()
        tensors.update({f"{name}/{key}": weight.grad for key, weight in model.named_parameters()})
        tensors[f"{name}_loss"] = loss.detach()

    for name, trainer_class, config, generated in (
        ("rloo", trl.RLOOTrainer, trl.RLOOConfig, completions),
        ("grpo", trl.GRPOTrainer, trl.GRPOConfig, (completions, None)),
    ):
        rows = [{"prompt": query} for query in QUERIES]
        trainer = trainer_class(
            str(folder),
            lambda **_: SCORES,
            config(**common, num_generations=4, num_iterations=2, temperature=0.7),
            datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
        )
        trainer._generate_single_turn = lambda *_, result=generated, **__: result
        trainer.current_gradient_accumulation_steps = 1
        trainer.model.train().load_state_dict(stages["old"].state_dict())
        batch = trainer._generate_and_score_completions(rows)
        trainer.model.load_state_dict(stages["new"].state_dict())
        keep(name, trainer.compute_loss(trainer.model, batch), trainer.model)
        assert 0 < trainer._metrics["train"]["clip_ratio/region_mean"][0] < 1

    rows = [dict(prompt=QUERIES[i], chosen=RESPONSES[i], rejected=RESPONSES[i + 1]) for i in range(0, 8, 2)]
    trainer = trl.DPOTrainer(
        copy.deepcopy(stages["new"]),
        stages["reference"],
        trl.DPOConfig(**common),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    keep("dpo", trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))), trainer.model)
    save_file({key: value.clone() for key, value in tensors.items()}, RECORDED, {"trl": trl.__version__})


if __name__ == "__main__":
    main()
