"""The example of a Hugging Face model, on small ones with random weights."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

EXAMPLE = Path(__file__).parents[4] / "examples/python/huggingface_moe.py"
WORDS = [f"w{number}" for number in range(64)]
PROMPTS = ["w1 w2 w3 w4 w5 w6 w7", "w9", "w20 w8 w33"]
SMALL = dict(
    vocab_size=len(WORDS),
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    # The random weights are large enough for the experts to decide which tokens are generated.
    initializer_range=0.3,
)
CONFIGS = {
    "mixtral": transformers.MixtralConfig(num_local_experts=8, num_experts_per_tok=2, **SMALL),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=16,
        mlp_only_layers=[1],
        **SMALL,
    ),
}


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("huggingface_moe", EXAMPLE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def greedy(model, prompt):
    tokens = torch.tensor([[WORDS.index(word) for word in prompt.split()]])
    mask = torch.ones_like(tokens)
    made = model.generate(tokens, attention_mask=mask, max_new_tokens=10, do_sample=False)
    return made[0, tokens.shape[1] :].tolist()


# Eight experts do not divide among three ranks.
@pytest.mark.parametrize("family, ranks", [("mixtral", 3), ("qwen3_moe", 2)])
def test_each_rank_generates_what_the_unmodified_model_does(family, ranks, device, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]).eval()
    # Rank 0 ends early, and must go on serving the others.
    model.generation_config.eos_token_id = None
    model.generation_config.eos_token_id = greedy(model, PROMPTS[0])[1]
    expected = [greedy(model, prompt) for prompt in PROMPTS[:ranks]]
    assert len(expected[0]) < max(map(len, expected))

    model.save_pretrained(tmp_path)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, WORDS[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)

    command = ["mori", "run", "-n", str(ranks), "--", sys.executable, EXAMPLE, tmp_path, "--check"]
    command += ["--device", device, "--max-new-tokens=10", *(f"--prompt={p}" for p in PROMPTS)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    for rank, tokens in enumerate(expected):
        answer = " ".join(WORDS[token] for token in tokens)
        assert f"rank {rank}: {PROMPTS[rank]!r} -> {answer!r}\n" in result.stdout
        assert f"rank {rank}: OK: the same tokens" in result.stdout


def test_the_check_finds_other_logits_and_tokens(example):
    logits = torch.tensor([[1.0, 2.0], [4.0, 3.0]])
    for ours in ([1, 0], logits + 0.01), ([1, 1], logits), ([1, 0], logits * torch.nan):
        with pytest.raises(SystemExit, match="FAILED"):
            example.compare(ours, ([1, 0], logits), "float32")
    assert "another token at step 2" in example.compare(
        ([1, 1], logits + 0.01), ([1, 0], logits), "bfloat16"
    )


def test_refusals(example, tmp_path):
    with pytest.raises(SystemExit, match="LlamaForCausalLM has no module of stacked experts"):
        example.blocks_of(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)))
    with pytest.raises(SystemExit, match=f"cannot load {tmp_path}"):
        example.load(str(tmp_path), "float32", "w1")
