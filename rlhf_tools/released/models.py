"""Released names for models, sampling and scoring."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from rlhf_tools.extras import layers, layouts
from rlhf_tools.released.blocks import PAD

NAMES = """CPU_TRUNK_BYTES RUN_INFO TextScorer use_our_layers max_positions freeze_except find_blocks has_adapter
add_lora probing suitable_rows invert_cdf decode decode_plainly holding_output_layer import_file further_parameters
function_flags wanted_columns function_scorer classifier_scorer as_reward_model accuracy_interval correlations"""
CPU_TRUNK_BYTES = 2**27
RUN_INFO = "run_info"
TextScorer = Callable[[list[str], list[str]], list[float]]


def use_our_layers(script: Any, model: Any, output_layer: nn.Module | None) -> None:
    for name, layer in list(model.named_modules()):
        if layer is output_layer and type(layer) is nn.Linear:
            model.set_submodule(name, head := script.Fp32Linear(layer.in_features, layer.out_features, device="meta"))
            head.weight, head.bias = layer.weight, layer.bias
    layers.sped_up(model)


def max_positions(config: Any) -> float:
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    return limit if limit > 0 else math.inf


def freeze_except(model: nn.Module, part: nn.Module) -> None:
    for weight in set(model.parameters()) - set(part.parameters()):
        weight.requires_grad_(False)


def find_blocks(model: Any) -> list[nn.Module]:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    return list(next((x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == count), []))


def has_adapter(model: nn.Module) -> bool:
    return any(hasattr(layer, "get_base_layer") for layer in model.modules())


def add_lora(script: Any, args: Any, model: Any) -> Any:
    return script.extra("adapters", "--lora-rank").add_lora(model, vars(args), script.rng(args.seed, "torch lora"))


@contextmanager
def probing(script: Any, model: nn.Module) -> Iterator[Tensor]:
    modes, device = {part: part.training for part in model.modules()}, next(model.parameters()).device
    text = [1, 5, 2, 7, 3, 9, 4, 6]
    try:
        model.eval()
        with torch.no_grad(), script.patch_environment(ACCELERATE_MIXED_PRECISION="no"), script.true_fp32(device):
            yield script.pad([text, [PAD] * 3 + text[:5], text[:5]]).to(device)
    finally:
        for part, mode in modes.items():
            part.training = mode


def suitable_rows(script: Any, length: int) -> int:
    return script.Args(query_length=length, response_length=0).rows_per_pass


def invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cdf = weights.cumsum(-1)
    return (cdf < uniform[:, None] * cdf[:, -1:]).sum(-1)


def decode_plainly(script: Any, model: Any, tokens: Tensor, uniforms: Tensor, eos: int | None) -> list[Tensor]:
    """For the last R places of `tokens`: the responses, their log-probabilities and the states behind them."""
    start = tokens.shape[1] - uniforms.shape[1]
    tokens, logprobs, states = tokens.clone(), [], []
    going = torch.ones(len(tokens), dtype=torch.bool, device=tokens.device)
    cache = None
    for t in range(uniforms.shape[1]):
        distribution, hidden, cache = model.predict(tokens[:, : start + t], 1, cache=cache)
        token = script.next_token(distribution[:, 0], uniforms[:, t])
        tokens[:, start + t] = token * going
        logprobs.append(distribution[range(len(token)), 0, token] * going)
        states.append(hidden[:, 0] * going[:, None])
        going = going & ~torch.isin(token, token.new_tensor(script.spellings(eos)))
    return [tokens[:, start:], torch.stack(logprobs, 1), torch.stack(states, 1)]


def decode(script: Any, model: Any, tokens: Tensor, uniforms: Tensor, compiled: bool, eos: Any = None) -> list[Tensor]:
    """As `decode_plainly`, and the frozen blocks' output for all tokens."""
    outputs = decode_plainly(script, model, tokens, uniforms, eos)
    whole = torch.cat([tokens[:, : -uniforms.shape[1]], outputs[0]], 1)
    return [*outputs, model.body.trunk(whole, script.make_layout(whole)).float()]


def holding_output_layer(model: Any) -> Any:
    return nullcontext()


def import_file(path: Path, source: bytes) -> ModuleType:
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{abs(hash(source))}"
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))  # type: ignore[arg-type]
    sys.path.insert(0, str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def further_parameters(function: Callable[..., Any]) -> dict[str, bool]:
    further = list(inspect.signature(function).parameters.values())[2:]
    return {p.name: p.default is p.empty for p in further if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def function_flags(args: Any) -> dict[str, str]:
    specs = {name: getattr(args, name, None) for name in ("reward", "judge", "labeler")}
    return {name: spec for name, spec in specs.items() if spec and (".py:" in spec or name == "labeler")}


def wanted_columns(script: Any, args: Any) -> dict[str, bool]:
    return layouts.wanted_columns(script.user_functions(args).values())


def function_scorer(script: Any, spec: str, function: Callable[..., Any]) -> Any:
    return script.FunctionScorer(spec, function)


def classifier_scorer(script: Any, args: Any, model: Any, tokenizer: Any) -> Any:
    outputs = model.config.num_labels
    script.require(outputs <= 2, f"it has {outputs} outputs; a scorer needs one or two")
    tokenizer.truncation_side = "left"
    return script.Classifier(args, model, tokenizer)


def as_reward_model(script: Any, args: Any, classifier: Any, base: Any) -> Any:
    embedding = classifier.get_input_embeddings()
    embedding.weight = nn.Parameter(embedding.weight[: len(base.model.get_input_embeddings().weight)])
    if args.lora_rank and getattr(args, "critic_from_reward", False):
        classifier = add_lora(script, args, classifier)
    top = args.trainable_layers and min(args.trainable_layers, classifier.config.num_hidden_layers)
    model = script.RewardModel(script.Body(classifier.base_model, top), script.rng(0, "unused"))
    model.head.weight.data = classifier.score.weight.data
    model.bias.data += classifier.config.score_offset
    return model


def accuracy_interval(correct: np.ndarray, labels: list[Any]) -> float:
    _, query = np.unique([hash(tuple(label.query)) for label in labels], return_inverse=True)
    error = np.linalg.norm(np.bincount(query, correct - correct.mean())) / len(labels)
    return round(max(1.96 * float(error), 1.96**2 / (int(query.max()) + 1 + 1.96**2)), 6) if query.max() else 1.0


def correlations(kind: str, outputs: Tensor, targets: Tensor) -> dict[str, float]:
    pair = (outputs[:, 0] if kind == "score" else outputs[:, 1] - outputs[:, 0]).tolist(), targets.tolist()
    measures = {"correlation": stats.pearsonr, "rank_correlation": stats.spearmanr}
    varies = all(len(set(side)) > 1 for side in pair)
    return {name: float(measure(*pair).statistic) if varies else 0.0 for name, measure in measures.items()}
