"""Works out each step's memory from the real teachers' configurations. Nothing is downloaded, and no GPU is needed.

Weights are counted on the meta device. Activations are the peak of the live tensors in one call of each network,
traced on fake tensors at the largest size that a step gives it.

python -m scripts.check_teachers
"""

import json
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import diffusers
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from canvas360.cli.flags import make_parser
from canvas360.memory import GB
from canvas360.synthesis.memory import WORKING_BYTES, Footprint, weight_bytes
from canvas360.synthesis.teachers import ALWAYS_FP32, footprints, skeletons
from scripts.live_tensors import LiveTensors
from synthesize import DESCRIBER as QWEN_8B
from synthesize import FLORENCE, GROUNDING_DINO, MEASURER, SKY_FINDER
from synthesize import REDRAWER as FLUX2_DEV

QWEN_30B = "Qwen/Qwen3-VL-30B-A3B-Instruct"
KLEIN_4B = "black-forest-labs/FLUX.2-klein-4B"


def language_model(
    width: int, layers: int, feed_forward: int, kv_heads: int = 8, vocab: int = 151936
) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": feed_forward, "vocab_size": vocab}
    return sizes | {"num_attention_heads": 32, "num_key_value_heads": kv_heads, "head_dim": 128}


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
VIT_LARGE = {
    "model_type": "dinov2",
    "image_size": 518,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
SWIN_BASE = {"model_type": "swin", "embed_dim": 128, "depths": [2, 2, 18, 2], "num_heads": [4, 8, 16, 32]}

# Each model's sizes, where they are not its class's defaults. docs/synthesis.md gives their sources.
CONFIGS: dict[str, dict[str, Any]] = {
    QWEN_8B: {
        "model_type": "qwen3_vl",
        "text_config": language_model(4096, 36, 12288),
        "vision_config": {"out_hidden_size": 4096},
    },
    QWEN_30B: {
        "model_type": "qwen3_vl_moe",
        "text_config": language_model(2048, 48, 6144, kv_heads=4) | EXPERTS,
        "vision_config": {"out_hidden_size": 2048},
    },
    MEASURER: {
        "model_type": "depth_anything",
        "backbone_config": VIT_LARGE | {"out_indices": [5, 12, 18, 24], "reshape_hidden_states": False},
        "reassemble_hidden_size": 1024,
        "neck_hidden_sizes": [256, 512, 1024, 1024],
        "fusion_hidden_size": 256,
    },
    SKY_FINDER: {
        "model_type": "upernet",
        "backbone_config": {"model_type": "convnext", "hidden_sizes": [96, 192, 384, 768], "out_indices": [1, 2, 3, 4]},
        "auxiliary_in_channels": 384,
        "num_labels": 150,
    },
    GROUNDING_DINO: {
        "model_type": "grounding-dino",
        "backbone_config": SWIN_BASE | {"window_size": 12, "out_indices": [2, 3, 4]},
    },
    FLORENCE: {
        "model_type": "florence2",
        "text_config": {"model_type": "bart", "vocab_size": 51328, "max_position_embeddings": 4096},
        "vision_config": {
            "embed_dim": [256, 512, 1024, 2048],
            "num_heads": [8, 16, 32, 64],
            "num_groups": [8, 16, 32, 64],
        },
    },
}
# Pipelines: the text encoder's class and sizes, and the transformer's sizes.
PIPELINES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    FLUX2_DEV: ("Mistral3ForConditionalGeneration", {"tie_word_embeddings": False}, {}),
    KLEIN_4B: (
        "Qwen3ForCausalLM",
        language_model(2560, 36, 9728) | {"tie_word_embeddings": True},
        {
            "num_layers": 5,
            "num_single_layers": 20,
            "num_attention_heads": 24,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        },
    ),
}
ROLES = {
    QWEN_8B: "describer",
    QWEN_30B: "describer",
    MEASURER: "measurer",
    SKY_FINDER: "sky_finder",
    GROUNDING_DINO: "grounding_dino",
    FLORENCE: "florence",
    FLUX2_DEV: "redrawer",
    KLEIN_4B: "redrawer",
}
STEPS = {
    "`caption`, `inpaint`": [QWEN_8B],
    "the same with Qwen3-VL-30B": [QWEN_30B],
    "`depth`": [MEASURER, MEASURER, SKY_FINDER],
    "`style`": [FLUX2_DEV],
    "`style` with klein-4B": [KLEIN_4B],
    "`edit`": [FLUX2_DEV, QWEN_8B, GROUNDING_DINO, FLORENCE],
    "`edit` with Qwen3-VL-30B": [FLUX2_DEV, QWEN_30B, GROUNDING_DINO, FLORENCE],
    "`edit` with klein-4B": [KLEIN_4B, QWEN_8B, GROUNDING_DINO, FLORENCE],
}


def write_config(name: str, folder: Path) -> str:
    """Writes a teacher's folder with no weights in it, and returns its path."""
    files = {"config.json": CONFIGS.get(name)}
    if name in PIPELINES:
        encoder, encoder_config, transformer_config = PIPELINES[name]
        parts = {"text_encoder": ["transformers", encoder], "transformer": ["diffusers", "Flux2Transformer2DModel"]}
        files = {
            "model_index.json": parts,
            "text_encoder/config.json": encoder_config,
            "transformer/config.json": transformer_config,
        }
    for file, config in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(config))
    return str(folder)


class OnMeta(LiveTensors):
    """For networks that mix meta tensors with real ones."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True  # a meta tensor has no value. These networks ask only whether their inputs are in order
        if any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(args)):  # sizes and ids stay real until here
            args = tree_map_only(Tensor, lambda x: x.to("meta"), args)
        return super().__torch_dispatch__(function, types, args, kwargs)


def fused_attention(query: Tensor, *_: object, **__: object) -> Tensor:
    """A GPU's kernel allocates only its result. The meta device's would hold every score."""
    return torch.empty_like(query)


def run_once(network: Any) -> None:
    """One call, on a 2048x1024 panorama as the network's processor passes it on."""
    blank = partial(torch.zeros, device="meta", dtype=network.dtype)
    tokens = partial(torch.zeros, device="meta", dtype=torch.long)
    match type(network).__name__:
        case "Flux2Transformer2DModel":  # a megapixel to draw and one to go by, in tokens of 16x16
            text = blank(1, 512, network.config.joint_attention_dim)
            guidance = blank(1) if network.config.guidance_embeds else None
            network(blank(1, 8192, 128), text, blank(1), blank(8192, 4), blank(512, 4), guidance)
        case "AutoencoderKLFlux2":
            network.decode(network.encode(blank(1, 3, 1024, 1024)).latent_dist.mean)
        case "Mistral3ForConditionalGeneration" | "Qwen3ForCausalLM":
            network(tokens(1, 512), output_hidden_states=True)
        case "Qwen3VLForConditionalGeneration" | "Qwen3VLMoeForConditionalGeneration":
            network.model.visual(blank(64 * 128, 3 * 2 * 16 * 16), torch.tensor([[1, 64, 128]]))
            network.model.language_model(tokens(1, 2048 + 128))
        case "DepthAnythingForDepthEstimation":
            network(blank(1, 3, 518, 518))
        case "UperNetForSemanticSegmentation":
            network(blank(1, 3, 512, 512)).logits.softmax(1)
        case "GroundingDinoForObjectDetection":
            network(blank(1, 3, 666, 1333), torch.tensor([[101, 2000, 1012, 102]]))
        case "Florence2ForConditionalGeneration":
            features = network.model.get_image_features(blank(1, 3, 768, 768)).pooler_output
            network.model.language_model(inputs_embeds=features, decoder_input_ids=tokens(1, 80))


@cache
@torch.no_grad()
def needs(name: str) -> tuple[list[Footprint], int]:
    """A teacher's networks in bf16, and the most that it takes on the device besides them."""
    role = ROLES[name]
    with tempfile.TemporaryDirectory() as folder:
        write_config(name, Path(folder))
        networks: list[Any] = skeletons(role, folder)
        sizes = footprints(role, folder, torch.bfloat16)
    vae_bytes = 0
    if role == "redrawer":
        with torch.device("meta"):
            networks.append(diffusers.AutoencoderKLFlux2())
        vae_bytes = weight_bytes(networks[-1]) // 2
    live = OnMeta()
    for network in networks:
        nn.Module.to(network.eval(), torch.float32 if role in ALWAYS_FP32 else torch.bfloat16)
        with live, patch("torch.nn.functional.scaled_dot_product_attention", fused_attention):
            run_once(network)
    return sizes, live.peak + vae_bytes


def main() -> None:
    make_parser(__doc__).parse_args()
    print("| Step | Weights | Largest network | Activations | Peak on the device | RAM for each rank |")
    print("|---|---|---|---|---|---|")
    for step, names in STEPS.items():
        networks = [network for name in names for network in needs(name)[0]]
        largest = max(network.weight_bytes for network in networks)
        activations = max(needs(name)[1] for name in names)
        assert activations < WORKING_BYTES, "synthesize.py sets too little aside"
        copied = sum(network.weight_bytes for network in networks if not network.is_mapped)
        figures = [sum(network.weight_bytes for network in networks), largest, activations, largest + activations]
        figures.append(copied if len(networks) > 1 else 0)  # a single network is loaded straight to the device
        print(f"| {step} | {' | '.join(f'{figure / GB:.1f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
