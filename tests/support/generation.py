"""Tiny encoder-decoders of transformers', and the ways of generating that are compared."""

import numpy as np

SIZES = {
    "vocab_size": 24,
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 20,
}

WAYS = {
    "greedy": {"max_new_tokens": 12},
    "greedy, with rules": {
        "max_length": 14,
        "min_new_tokens": 5,
        "repetition_penalty": 1.4,
        "no_repeat_ngram_size": 2,
        "suppress_tokens": [4, 5],
        "forced_eos_token_id": 2,
    },
    "beams": {"max_new_tokens": 12, "num_beams": 3, "eos_token_id": [2, 7]},
    "as for news": {
        "max_length": 16,
        "min_length": 5,
        "num_beams": 4,
        "length_penalty": 2.0,
        "no_repeat_ngram_size": 3,
        "early_stopping": True,
        "forced_bos_token_id": 0,
        "forced_eos_token_id": 2,
    },
    "never early": {
        "max_new_tokens": 10,
        "num_beams": 9,
        "early_stopping": "never",
        "length_penalty": 0.7,
        "encoder_no_repeat_ngram_size": 2,
        "repetition_penalty": 1.3,
    },
}

_PROMPTS = np.array([[2, 3 + i, 9, 3 + i, 20 - i] for i in range(6)])
FURTHER_WAYS = {
    "a prompt": WAYS["greedy, with rules"] | {"decoder_input_ids": _PROMPTS},
    "a prompt, with beams": WAYS["as for news"] | {"decoder_input_ids": _PROMPTS, "min_length": 9},
    "a prompt, never early": WAYS["never early"] | {"decoder_input_ids": _PROMPTS[:, :3]},
    "the start token alone": WAYS["as for news"] | {"decoder_input_ids": _PROMPTS[:, :1]},
    "the best beams": WAYS["beams"] | {"num_return_sequences": 2},
    "all beams of a prompt": WAYS["beams"]
    | {"num_return_sequences": 3, "decoder_input_ids": _PROMPTS},
}

SAMPLING = {
    "plain": {"do_sample": True},
    "cold": {"do_sample": True, "temperature": 0.6, "top_k": None, "top_p": 0.8},
    "every rule": {
        "do_sample": True,
        "temperature": 1.7,
        "top_k": 9,
        "top_p": 0.7,
        "repetition_penalty": 1.5,
        "min_new_tokens": 2,
    },
}
SAMPLED_BEAMS = {
    "do_sample": True,
    "num_beams": 2,
    "max_new_tokens": 2,
    "temperature": 1.5,
    "top_k": 9,
}


def randomized(model, seed=0):
    import torch

    torch.manual_seed(seed)
    with torch.no_grad():
        for name, x in model.state_dict().items():
            is_gain = "norm" in name.lower() and name.endswith("weight")
            # Strong positions and weak biases keep a text from repeating one token.
            spread = 1 if "positions" in name else 0.1 if is_gain or "bias" in name else 0.25
            x.normal_(mean=float(is_gain), std=spread)
    return model.eval()


def led(seed=0, **changes):
    import torch
    import transformers

    lengths = {"max_encoder_position_embeddings": 48, "max_decoder_position_embeddings": 20}
    config = transformers.LEDConfig(**SIZES | lengths | {"attention_window": [4, 8]} | changes)
    model = randomized(transformers.LEDForConditionalGeneration(config), seed)
    # No token is a favourite but the last, so that texts differ and end at different places.
    ids = torch.randint(24, (8, 16))
    with torch.no_grad():
        model.final_logits_bias -= model(ids, decoder_input_ids=ids).logits.mean((0, 1))
        model.final_logits_bias[0, 1:3] += torch.tensor([-9, 0.3])
    return model


def bart():
    import transformers

    config = transformers.BartConfig(**SIZES, max_position_embeddings=24)
    return randomized(transformers.BartForConditionalGeneration(config))


def documents(seed=0, length=21):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < np.array([length, 9, 14, length - 1, 5, 11])[:, None]
    return {
        "input_ids": np.where(mask, rng.integers(3, SIZES["vocab_size"], mask.shape), 1),
        "attention_mask": mask.astype(int),
        "global_attention_mask": (mask & (np.arange(length) % 8 == 0)).astype(int),
    }


def generated(theirs, inputs, options):
    """Padded to the full length."""
    import torch

    arrays = {
        k: torch.tensor(x) for k, x in (inputs | options).items() if isinstance(x, np.ndarray)
    }
    ids = theirs.generate(**options | arrays).numpy()
    prompt = np.shape(options.get("decoder_input_ids", [[2]]))[1]
    length = options.get("max_length") or options["max_new_tokens"] + prompt
    return np.pad(ids, [(0, 0), (0, length - ids.shape[1])], constant_values=1)


def two_steps(theirs, options):
    """The chance of each pair of first tokens, for the first document."""
    import torch

    def chances(prompts):
        inputs = {k: torch.tensor(x[:1].repeat(len(prompts), 0)) for k, x in documents().items()}
        least = max(options.get("min_new_tokens", 0) + 1 - len(prompts[0]), 0)
        out = theirs.generate(
            **inputs,
            **options | {"min_new_tokens": min(least, 1), "max_new_tokens": 1},
            decoder_input_ids=torch.tensor(prompts),
            output_scores=True,
            return_dict_in_generate=True,
        )
        return out.scores[0].softmax(-1).numpy()

    second = chances([[2, token] for token in range(24)])
    second[2] = np.eye(24)[1]  # padding follows the end
    return chances([[2]]).T * second


def continued(theirs):
    """What `continued.npz` holds."""
    import torch

    results = {name: generated(theirs, documents(), way) for name, way in FURTHER_WAYS.items()}
    results |= {name: two_steps(theirs, way) for name, way in SAMPLING.items()}
    torch.manual_seed(0)
    many = {name: x[:1].repeat(20000, 0) for name, x in documents().items()}
    seconds = generated(theirs, many, SAMPLED_BEAMS)[:, 2]
    return results | {"sampled beams": np.bincount(seconds, minlength=24) / len(seconds)}
