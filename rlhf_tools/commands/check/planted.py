"""The check's tiny world: a model that writes random letters, and a taste for vowels."""

import itertools
import json
import random
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from rlhf_tools.files import Row

TEMPLATE = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"


def vowels(queries: list[str], responses: list[str]) -> list[float]:
    return [sum(map(response.count, "aeiou")) for response in responses]


def write_model(folder: Path) -> None:
    """A Llama, because it has no biases. A weight without a true gradient would amplify rounding under Adam."""
    vocabulary = {token: index for index, token in enumerate([*string.ascii_lowercase, *" .\n", "<|endoftext|>"])}
    letters = Tokenizer(models.BPE(vocabulary, merges=[]))
    letters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<|endoftext|>")
    tokenizer.chat_template = TEMPLATE
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        initializer_range=0.1,
        attention_dropout=0.1,  # so that a copy which turns dropout on is found out
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def word(generator: random.Random, length: int) -> str:
    return "".join(generator.choices(string.ascii_lowercase, k=length))


def write_queries(path: Path) -> None:
    generator = random.Random(0)
    path.write_text("".join(word(generator, generator.randint(2, 10)) + "\n" for _ in range(200)))


def write_labels(path: Path, columns: list[Row]) -> None:
    """The labels take turns in having each of `columns`, which a copy may read."""
    generator = random.Random(0)
    with path.open("w") as file:
        for more in itertools.islice(itertools.cycle(columns), 1200):
            samples = [" " + word(generator, 5) for _ in range(4)]
            scores = vowels([], samples)
            row: Row = {f"sample{index}": sample for index, sample in enumerate(samples)}
            row |= {"query": word(generator, generator.randint(2, 10)), "best": scores.index(max(scores))}
            print(json.dumps(more | row, default=str), file=file)
