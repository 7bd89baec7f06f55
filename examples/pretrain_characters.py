"""Train a small character-level transformer from scratch on a text file. The output is a --base-model.

python examples/pretrain_characters.py shakespeare.txt runs/characters
"""

import math
from pathlib import Path

import torch
import transformers
import tyro
from tokenizers import Tokenizer, decoders, models
from tqdm import trange


def character_tokenizer(text: str) -> transformers.PreTrainedTokenizerFast:
    """One token per character of `text`: BPE with no merges. Other characters are dropped."""
    vocabulary = {token: index for index, token in enumerate([*sorted(set(text)), "<|endoftext|>"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def pretrain(text_file: Path, output_dir: Path, /, steps: int = 1000, context: int = 96, seed: int = 1) -> None:
    """Train on random windows of TEXT_FILE, which is UTF-8, and save to OUTPUT_DIR.

    Args:
        steps: Optimizer steps, of 16 windows each.
        context: Characters in a window; PPO's query and response must fit in it.
        seed: For the weights and the windows.
    """
    if output_dir.exists():
        raise SystemExit(f"Error: {output_dir} already exists.")
    try:
        text = text_file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Error: cannot read {text_file} as UTF-8 text: {error}") from error
    if len(text) <= context:
        raise SystemExit(f"Error: {text_file} must be longer than --context {context} characters.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    tokenizer = character_tokenizer(text)
    windows = torch.tensor(tokenizer.encode(text)).unfold(0, context, 1)
    # A Llama-style model, with half a million weights.
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=context, hidden_size=128, intermediate_size=256,
        num_hidden_layers=3, num_attention_heads=4, bos_token_id=None, eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step in (bar := trange(steps, desc="Pretraining", mininterval=2)):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 30, (1 + math.cos(math.pi * step / steps)) / 2)
        batch = windows[torch.randint(len(windows), (16,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    model.save_pretrained(output_dir)
    tokenizer.save_pretrained(output_dir)
    print(f"Model: {output_dir}")


if __name__ == "__main__":
    tyro.cli(pretrain)
