"""Each teacher through its real library class, with tiny random weights saved to disk and loaded by path."""

import json
import string
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import transformers as tf
from conftest import CPU
from PIL import Image, ImageChops
from test_synthesis import synthesize
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from canvas360.depth import read_depth
from canvas360.errors import InputError
from canvas360.synthesis.teachers import Teachers, skeletons
from scripts.check_teachers import FLUX2_DEV, KLEIN_4B, QWEN_8B, QWEN_30B, ROLES, write_config
from synthesize import FLORENCE, GROUNDING_DINO, MEASURER

TEACHERS = Teachers(CPU, torch.float32, [])
PICTURE = Image.effect_mandelbrot((160, 64), (-2, -1, 1, 1), 20).convert("RGB")
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer(*special, **named):
    words = ["<s>", "<pad>", "</s>", "<unk>", *special, *named.values(), "outdoors", "chair", *string.ascii_lowercase]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.add_special_tokens([*special])
    ends = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, extra_special_tokens=named, **ends)


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its generation settings leave it two words, so that its answers are ones that the steps can use."""
    marks = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    marks |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    words = tokenizer(**marks)
    template = (
        "{% for part in messages[0].content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}"
    )
    images = tf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 128**2})
    processor = tf.Qwen3VLProcessor(images, words, tf.Qwen3VLVideoProcessor(), chat_template=template)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = SMALL | {"vocab_size": len(words), "num_key_value_heads": 1, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    ids = {f"{name}_id": words.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    config = tf.Qwen3VLConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}, **ids)
    model, (outdoors, chair) = (
        tf.Qwen3VLForConditionalGeneration(config),
        words.convert_tokens_to_ids(["outdoors", "chair"]),
    )
    model.generation_config.update(
        eos_token_id=2, sequence_bias=[[[outdoors], 50.0], [[outdoors, chair], 99.0], [[chair, 2], 99.0]]
    )
    return save(tmp_path_factory.mktemp("qwen"), processor, model)


def depth_anything(folder, kind):
    backbone = tf.Dinov2Config(
        **SMALL | {"num_hidden_layers": 4}, out_indices=[1, 2, 3, 4], reshape_hidden_states=False
    )
    sizes = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [4] * 4, "fusion_hidden_size": 8, "head_hidden_size": 4}
    config = tf.DepthAnythingConfig(backbone_config=backbone, depth_estimation_type=kind, max_depth=20, **sizes)
    processor = tf.DPTImageProcessor(size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14)
    return save(folder, processor, tf.DepthAnythingForDepthEstimation(config))


def upernet(folder, labels):
    """It takes every pixel for the last of its labels."""
    backbone = tf.ConvNextConfig(hidden_sizes=[4] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4])
    config = tf.UperNetConfig(
        backbone_config=backbone, hidden_size=4, use_auxiliary_head=False, id2label=dict(enumerate(labels))
    )
    model = tf.UperNetForSemanticSegmentation(config)
    model.decode_head.classifier.bias.data[-1] = 9
    return save(folder, tf.SegformerImageProcessor(size={"height": 64, "width": 64}), model)


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    vocab = {f"w{i}": i for i in range(1100)}  # it finds phrases by BERT's numbers for these marks
    for word, number in {"[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103, ".": 1012}.items():
        vocab[word] = vocab.pop(f"w{number}")
    processor = tf.GroundingDinoProcessor(
        tf.GroundingDinoImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}), tf.BertTokenizer(vocab)
    )
    config = tf.GroundingDinoConfig(
        backbone_config=tf.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
        ),
        text_config={"model_type": "bert", "vocab_size": 1100} | SMALL,
        **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
        num_queries=5,
    )
    return save(tmp_path_factory.mktemp("dino"), processor, tf.GroundingDinoForObjectDetection(config))


@pytest.fixture(scope="module")
def florence(tmp_path_factory):
    """Its generation settings make it say "chair", and a box from 10%, 20% to 50%, 80%."""
    places = [f"<loc_{n}>" for n in (100, 200, 500, 800)]
    words = tokenizer(*places, image_token="<image>")
    words.backend_tokenizer.decoder = decoders.Fuse()  # no spaces between tokens, as with its byte-level one
    images = tf.CLIPImageProcessor(size={"height": 64, "width": 64}, do_center_crop=False, image_seq_length=5)
    processor = tf.Florence2Processor(
        images, words, post_processor_config={"phrase_grounding": {"banned_grounding_tokens": []}}
    )
    text = {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
    vision = {
        "depths": [1] * 4,
        "embed_dim": [8] * 4,
        "num_heads": [1] * 4,
        "num_groups": [1] * 4,
        "projection_dim": 16,
    }
    config = tf.Florence2Config(
        text_config={"model_type": "bart", "d_model": 16, "vocab_size": len(words)} | text,
        vision_config=vision,
        image_token_id=words.image_token_id,
    )
    model, said = tf.Florence2ForConditionalGeneration(config), words.convert_tokens_to_ids(["chair", *places, "</s>"])
    bias = [[said[:1], 50.0], *([said[i : i + 2], 99.0] for i in range(5))]
    model.generation_config.update(decoder_start_token_id=2, eos_token_id=2, sequence_bias=bias)
    return save(tmp_path_factory.mktemp("florence"), processor, model)


@pytest.fixture(scope="module")
def flux2(tmp_path_factory):
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    template = "{% for message in messages %}{{ message.content[0].text }}{% endfor %}"
    text = SMALL | {"model_type": "mistral", "num_hidden_layers": 30, "num_key_value_heads": 1, "head_dim": 4}
    encoder = tf.Mistral3Config(text_config=text | {"vocab_size": len(words)}, vision_config=SMALL | {"image_size": 28})
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    pipeline = diffusers.Flux2Pipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        diffusers.AutoencoderKLFlux2(
            **blocks, block_out_channels=[4] * 4, layers_per_block=1, latent_channels=2, norm_num_groups=1
        ),
        tf.Mistral3ForConditionalGeneration(encoder),
        tf.PixtralProcessor(tf.PixtralImageProcessor(), words, chat_template=template),
        diffusers.Flux2Transformer2DModel(
            in_channels=8,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=48,
            axes_dims_rope=(2, 2, 2, 2),
        ),
    )
    return save(tmp_path_factory.mktemp("flux2"), pipeline)


def test_qwen_captions_and_describes_holes(qwen, photos):
    (photos / "metadata.jsonl").unlink()
    synthesize("caption", photos, "set", "--teacher", qwen)
    rows = synthesize("inpaint", photos, "set", "--teacher", qwen)
    assert len(rows) == 9 and {(row["caption"], row["scene"]) for row in rows} == {("outdoors chair", "outdoor")}


def test_depth_anything_gives_metres_and_a_relative_model_is_refused(photos, tmp_path):
    rows = synthesize("depth", photos, "set", "--teacher", depth_anything("metric", "metric"))
    assert read_depth(tmp_path / "set" / rows[0]["depth_file_name"], 32, "indoor", None).min() > 9  # half of its 20 m
    with pytest.raises(InputError, match="gives relative depth"):
        TEACHERS.measurer(depth_anything("relative", "relative"))


def test_what_upernet_takes_for_sky_is_at_the_clipping_distance_outdoors_only(photos):
    rows = [{"file_name": "0.png", "scene": "indoor"}, {"file_name": "1.png"}]
    (photos / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--scene", "outdoor", "--teacher", depth_anything("metric", "metric"), "--sky-teacher"]
    for out, labels in {"open": ["wall", "sky"], "closed": ["sky", "wall"]}.items():
        rows = synthesize("depth", photos, out, *flags, upernet(f"{out}-teacher", labels))
        indoor, outdoor = (read_depth(Path(out, row["depth_file_name"]), 32, row["scene"], None) for row in rows)
        assert indoor.max() <= 10 and (outdoor.min() > 99.9 if out == "open" else outdoor.max() < 30)
    with pytest.raises(InputError, match="no class named sky"):
        TEACHERS.sky_finder(upernet("pets", ["cat", "dog"]))


@torch.no_grad()
def test_detectors_give_boxes_in_the_pictures_pixels(dino, florence):
    assert TEACHERS.florence(florence)(PICTURE, "chair").tolist() == [pytest.approx([16, 13, 80, 51], abs=1)]
    detect = TEACHERS.grounding_dino(dino)
    boxes = detect(PICTURE, "chair")
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2
    assert len(boxes) and (middles > 0).all() and (middles < torch.tensor(PICTURE.size)).all()


def test_flux2_is_given_the_whole_padded_panorama(flux2, photos, monkeypatch):
    encode, shapes = diffusers.AutoencoderKLFlux2.encode, []
    monkeypatch.setattr(
        diffusers.AutoencoderKLFlux2, "encode", lambda self, x: shapes.append(x.shape) or encode(self, x)
    )
    assert len(synthesize("style", photos, "noise", "--teacher", flux2, "--steps", 1, "--per-source", 1)) == 3
    assert shapes == [(1, 3, 64, 128 + 32)] * 3  # not cropped. What it draws is noise, so all three are rejected
    rows = synthesize("style", photos, "kept", "--teacher", flux2, "--steps", 1, "--min-agreement", -1)
    assert rows[1]["caption"].startswith("Convert") and rows[1]["context_file_name"] == "0.png"


def test_klein_redraws_with_its_qwen_text_encoder(flux2):
    dev = diffusers.Flux2Pipeline.from_pretrained(flux2)
    words = tokenizer()
    words.chat_template = "{{ messages[0].content }}"
    text = SMALL | {"num_hidden_layers": 28, "num_key_value_heads": 1, "head_dim": 4, "vocab_size": len(words)}
    encoder = tf.Qwen3ForCausalLM(tf.Qwen3Config(**text))
    transformer = type(dev.transformer).from_config(dev.transformer.config, guidance_embeds=False)
    save("klein", diffusers.Flux2KleinPipeline(dev.scheduler, dev.vae, encoder, words, transformer, is_distilled=True))
    redraw = Teachers(CPU, torch.float32, [("redrawer", "klein")]).redrawer("klein", 1)
    assert redraw(PICTURE, "a", 0) == redraw(PICTURE, "a", 0) != redraw(PICTURE.rotate(180), "a", 0)


def test_kontext_keeps_the_size_and_a_pipeline_that_cannot_edit_is_refused(flux):
    save("kontext", diffusers.FluxKontextPipeline.from_pretrained(flux))
    redraw = TEACHERS.redrawer("kontext", 1)
    assert redraw(PICTURE, "a", 0) == redraw(PICTURE, "a", 0) != redraw(PICTURE.rotate(180), "a", 0)
    with pytest.raises(InputError, match="takes no picture"):
        TEACHERS.redrawer(str(flux), 1)


def test_the_edit_step_with_all_four(qwen, dino, florence, flux2, photos, monkeypatch, capsys):
    monkeypatch.setattr("canvas360.synthesis.grounding.MIN_IOU", 0)  # random detectors agree on nothing
    teachers = ["--teacher", flux2, "--lister", qwen, "--grounding-dino", dino, "--florence", florence]
    synthesize("edit", photos, "set", *teachers, "--steps", 1)
    assert "rejected: the surroundings changed" in capsys.readouterr().out  # so FLUX.2's noise was checked


PUBLISHED_PARAMETERS = {
    QWEN_8B: [8_767_123_696],
    QWEN_30B: [31_070_754_032],
    MEASURER: [335_315_649],
    GROUNDING_DINO: [232_315_264],
    FLORENCE: [776_505_344],
    FLUX2_DEV: [24_011_361_280, 32_223_281_152],  # the text encoder, and the transformer
    KLEIN_4B: [4_022_468_096, 3_875_544_576],
}


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_the_configurations_give_the_published_numbers_of_parameters(name, tmp_path):
    networks = skeletons(ROLES[name], write_config(name, tmp_path))
    assert [network.num_parameters() for network in networks] == PUBLISHED_PARAMETERS[name]


@pytest.mark.parametrize("step", ["style", "edit"])
def test_teachers_that_cannot_fit_are_refused_before_their_weights_are_needed(step, photos, monkeypatch):
    """With the real teachers' configurations, and no weights."""
    names = {name: write_config(name, Path(name.split("/")[1])) for name in (FLUX2_DEV, KLEIN_4B, QWEN_8B)}
    others = [("describer", names[QWEN_8B])] if step == "edit" else []
    card = torch.device("meta")

    def teachers(redrawer, gigabytes, ram=64, dtype=torch.bfloat16):
        monkeypatch.setattr("canvas360.synthesis.memory.budget", lambda *_: gigabytes * 1e9)
        monkeypatch.setattr("canvas360.synthesis.memory.ram_bytes", lambda: ram * 1e9)
        return Teachers(card, dtype, [("redrawer", names[redrawer]), *others])

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert teachers(FLUX2_DEV, 76).memory.takes_turns
    assert teachers(KLEIN_4B, 23).memory.takes_turns == (step == "edit")
    with pytest.raises(InputError, match="FLUX.2-dev needs 69 GB on meta, which has 23 GB.*FLUX.2-klein-4B"):
        teachers(FLUX2_DEV, 23)
    with pytest.raises(InputError, match="GB of RAM, and this machine has 512 GB"):
        teachers(FLUX2_DEV, 76, ram=512, dtype=torch.float16)  # which each rank would convert for itself
    with pytest.raises(SystemExit, match="GB of RAM"):
        synthesize("style", photos, "set", "--teacher", names[FLUX2_DEV])
    assert not Path("set").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_teachers_take_turns_on_the_device_and_wait_in_their_files(qwen, flux2, monkeypatch):
    """cpu:0 stands in for a card: moving a tensor there copies it."""
    answer = TEACHERS.describer(qwen)(PICTURE, "a")
    picture = TEACHERS.redrawer(flux2, 1)(PICTURE, "a", 0)
    teachers = Teachers(CPU, torch.float32, [])
    memory, networks, on_device = teachers.memory, set(), []
    memory.device, memory.room, memory.takes_turns = torch.device("cpu:0"), 0, True

    def in_file(weight):
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if ".safetensors" in line]
        return any(int(a, 16) <= weight.data_ptr() < int(b, 16) for a, b in (line[0].split("-") for line in lines))

    def bring(network, bring=memory.bring):
        bring(network)
        networks.add(network)
        matrices = {each: [weight for weight in each.parameters() if weight.ndim == 2][::9] for each in networks}
        on_device.append([each for each in networks if not all(map(in_file, matrices[each]))] == [network])

    monkeypatch.setattr(memory, "bring", bring)
    ask, redraw = teachers.describer(qwen), teachers.redrawer(flux2, 1)
    for _ in range(2):
        assert ask(PICTURE, "a") == answer
        difference = ImageChops.difference(redraw(PICTURE, "a", 0), picture)
        assert max(difference.tobytes()) <= 1  # some CPUs round a copied weight's product differently
    assert len(networks) == 3 and all(on_device)
