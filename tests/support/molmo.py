"""A small random Molmo, under the names that the authors' modules give their parameters."""

import json

import torch
from safetensors.torch import save_file
from transformers import Qwen2Tokenizer

from tests.support.tokenizers import byte_level_tokenizer

END = "<|endoftext|>"
TOWER = {
    **{"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 10, "num_attention_heads": 3},
    **{"image_size": 32, "patch_size": 4},
}
# Like the published one, it knows neither images nor a start token.
TEXT_TEMPLATE = "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }} {% endfor %}"


def molmo_shapes(config, tower):
    width, doubled, narrow = config["hidden_size"], config["intermediate_size"], tower["hidden_size"]
    fused = width + 2 * config["num_key_value_heads"] * width // config["num_attention_heads"]

    def biased(prefix, **modules):
        weights = {f"{prefix}{name}.weight": shape for name, shape in modules.items()}
        return weights | {f"{prefix}{name}.bias": shape[:1] for name, shape in modules.items()}

    decoder = {
        **dict.fromkeys(("wte.embedding", "ff_out.weight"), (config["embedding_size"], width)),
        "wte.new_embedding": (128, width),
        "ln_f.weight": (width,),
    }
    for layer in range(config["num_hidden_layers"]):
        plain = {"attn_out": (width, width), "ff_proj": (doubled, width), "ff_out": (width, doubled // 2)}
        plain |= {"attn_norm": (width,), "ff_norm": (width,)}
        decoder |= {f"blocks.{layer}.{name}.weight": shape for name, shape in plain.items()}
        decoder |= biased(f"blocks.{layer}.", att_proj=(fused, width))

    square, pooling, hidden = (narrow, narrow), (narrow, 2 * narrow), tower["intermediate_size"]
    vision = {
        "pad_embed": (2, 2 * narrow),
        "image_vit.class_embedding": (narrow,),
        "image_vit.positional_embedding": (1 + (tower["image_size"] // tower["patch_size"]) ** 2, narrow),
        "image_vit.patch_embedding.weight": (narrow, 3 * tower["patch_size"] ** 2),
        **biased("image_vit.", pre_ln=(narrow,)),
        **biased("image_pooling_2d.", wq=pooling, wk=pooling, wv=pooling, wo=square),
        **dict.fromkeys(("image_projector.w1.weight", "image_projector.w3.weight"), (doubled // 2, narrow)),
        "image_projector.w2.weight": (width, doubled // 2),
    }
    for layer in range(tower["num_hidden_layers"]):
        block = f"image_vit.transformer.resblocks.{layer}."
        vision |= biased(block, attention_norm=(narrow,), ffn_norm=(narrow,))
        vision |= biased(f"{block}attention.", wq=square, wk=square, wv=square, wo=square)
        vision |= biased(f"{block}feed_forward.", w1=(hidden, narrow), w2=(narrow, hidden))
    parts = {"transformer": decoder, "vision_backbone": vision}
    return {f"model.{part}.{name}": shape for part, shapes in parts.items() for name, shape in shapes.items()}


def write_molmo(folder):
    """Views of 32 pixels and 4 by 4 tokens; up to 6 crops, 16 pixels apart."""
    trained = json.loads(byte_level_tokenizer(()).backend_tokenizer.to_str())["model"]
    vocabulary = trained["vocab"] | {END: len(trained["vocab"])}
    tokenizer = Qwen2Tokenizer(vocabulary, list(map(tuple, trained["merges"])), chat_template=TEXT_TEMPLATE)
    tokenizer.add_tokens(["<im_start>", "<im_end>", "<im_patch>", "<im_col>", "<|image|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)

    config = {
        **{"model_type": "molmo", "auto_map": {"AutoConfig": "config_molmo.MolmoConfig"}, "vision_config": TOWER},
        **{"hidden_size": 48, "intermediate_size": 112, "num_hidden_layers": 3, "max_position_embeddings": 1024},
        **{"num_attention_heads": 6, "num_key_value_heads": 2, "qkv_bias": True, "rope_theta": 1e6},
        **{"layer_norm_type": "rms", "layer_norm_eps": 1e-6, "norm_after": False, "clip_qkv": None},
        **{"vocab_size": len(vocabulary), "embedding_size": len(vocabulary), "weight_tying": False},
    }
    images = {
        "auto_map": {"AutoImageProcessor": "image_preprocessing_molmo.MolmoImageProcessor"},
        **{"base_image_input_size": [32, 32], "image_patch_size": 4, "max_crops": 6, "overlap_margins": [2, 2]},
        **{"image_token_length_h": 4, "image_token_length_w": 4, "image_padding_mask": True},
    }

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in molmo_shapes(config, TOWER).items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 1:
            tensors[name] = 0.3 * noise + name.endswith("weight")
        else:
            tensors[name] = noise * (shape[1] ** -0.5 if name.endswith("weight") else 1)
    shards = {name: f"model-0000{1 + ('vision' in name)}-of-00002.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, folder / shard)
    files = {"config": config, "preprocessor_config": images, "model.safetensors.index": {"weight_map": shards}}
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder
