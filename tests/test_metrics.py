"""Each metric through score.py, against another implementation or a closed form.

The learned ones have random weights here. That tests what is ours: which pixels a network sees, and the arithmetic.
"""

import json
import math
import os
from pathlib import Path
from string import ascii_letters

import numpy as np
import py360convert
import pytest
import scipy
import torch
from conftest import jiggle
from PIL import Image, ImageFilter
from skimage.metrics import peak_signal_noise_ratio
from torch import nn

import score
from canvas360.images import to_image
from canvas360.metrics.moments import Moments, frechet
from canvas360.metrics.networks import INCEPTION, Networks
from nano.render import render_panorama
from nano.textures import make_texture
from nano.world import make_scene


@pytest.fixture
def scores(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))

    def run(folder, metrics, *flags):
        capsys.readouterr()
        score.main([str(folder), "--metrics", metrics, "--json", *map(str, flags)])
        return json.loads(capsys.readouterr().out)

    return run


def write(folder, images):
    Path(folder).mkdir()
    for index, image in enumerate(images):
        image.save(f"{folder}/{index}.png")
    return images


def scenes(seeds, height=64):
    return [to_image(render_panorama(make_scene(seed), height)[0]) for seed in seeds]


def pixels(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def their_frechet(a, b):
    """The usual code, with the root of the product. It needs more rows than features."""
    s_a, s_b = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    return np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(s_a + s_b - 2 * scipy.linalg.sqrtm(s_a @ s_b).real)


def few_rows_frechet(a, b):
    """With fewer rows than features, the root's trace is the nuclear norm of the centred rows' products."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    x, y = ((each - each.mean(0)) / math.sqrt(len(each) - 1) for each in (a, b))
    return np.sum((a.mean(0) - b.mean(0)) ** 2) + np.sum(x**2) + np.sum(y**2) - 2 * np.linalg.norm(x @ y.T, "nuc")


def moments(rows):
    found = Moments()
    for part in torch.as_tensor(rows).split(7):
        found.add(part)
    return found


@pytest.mark.parametrize("max_rows", [10, 1000])
def test_frechet_distance(max_rows, monkeypatch):
    monkeypatch.setattr("canvas360.metrics.moments.MAX_ROWS", max_rows)
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(50, 6)) @ rng.normal(size=(6, 6)) + shift for shift in (100, 101))
    assert frechet(moments(a), moments(b)) == pytest.approx(their_frechet(a, b), rel=1e-8)
    assert frechet(moments(a[:3]), moments(b[:4])) == pytest.approx(few_rows_frechet(a[:3], b[:4]), rel=1e-5)
    assert frechet(moments(a), moments(a + 2)) == pytest.approx(6 * 2**2)


def test_psnr_is_a_mean_over_pictures(scores):
    true = write("true", scenes(range(3)))
    made = write("made", [image.filter(ImageFilter.GaussianBlur(1 + 2 * i)) for i, image in enumerate(true)])
    expected = np.mean([peak_signal_noise_ratio(np.array(a), np.array(b)) for a, b in zip(true, made, strict=True)])
    assert scores("made", "psnr", "--reference", "true") == pytest.approx({"psnr": expected}, abs=1e-3)
    assert scores("true", "psnr,ws-psnr,lines", "--reference", "true") == pytest.approx(
        {"psnr": 100, "ws_psnr": 100, "lines": 1}
    )


def test_ws_psnr_weighs_an_error_by_its_area(scores):
    """The cap above 60° is a sixth of the picture, and (1 - sin 60°) / 2 of the sphere."""
    (image,) = write("true", [Image.new("RGB", (192, 96))])
    image.paste((10, 10, 10), (0, 0, 192, 16))
    write("made", [image])
    shares = {"psnr": 1 / 6, "ws_psnr": (1 - math.sin(math.pi / 3)) / 2}
    expected = {name: 10 * math.log10(255**2 / (10**2 * share)) for name, share in shares.items()}
    assert scores("made", "psnr,ws_psnr", "--reference", "true") == pytest.approx(expected, abs=1e-3)


def test_seam_scores_of_a_ramp_and_of_one_colour(scores):
    write("ramp", [Image.fromarray(np.tile(np.arange(0, 128, 2, dtype=np.uint8), (32, 1)))])
    assert scores("ramp", "lrce,seam") == pytest.approx({"lrce": 126 / 255, "seam": 63}, rel=1e-4)
    write("flat", [Image.new("RGB", (64, 32), "red")])
    assert scores("flat", "lrce,seam") == {"lrce": 0, "seam": 1}


def test_texture_fools_lrce_but_not_the_seam_ratio(scores):
    write("noise", [to_image(torch.rand(3, 64, 128) * 2 - 1) for _ in range(20)])
    write("cropped", [image.crop((0, 0, 112, 64)) for image in scenes(range(20))])
    noise, cropped = scores("noise", "lrce,seam"), scores("cropped", "lrce,seam")
    assert noise["lrce"] > cropped["lrce"]
    assert noise["seam"] == pytest.approx(1, abs=0.05) and cropped["seam"] > 3


def test_fid_is_torch_fidelitys(scores, monkeypatch):
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    with monkeypatch.context() as patch:
        patch.setattr("torch_fidelity.feature_extractor_inceptionv3.load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        model = FeatureExtractorInceptionV3("random", ["2048"])
    for weight in (each for each in model.parameters() if each.ndim == 4):
        nn.init.kaiming_normal_(weight)
    (cache := Path(torch.hub.get_dir(), "checkpoints")).mkdir(parents=True)
    torch.save(model.state_dict(), cache / Path(INCEPTION).name)

    a, b = (model(pixels(write(name, scenes(seeds))))[0] for name, seeds in {"a": range(3), "b": range(3, 6)}.items())
    assert scores("a", "fid", "--reference", "b")["fid"] == pytest.approx(few_rows_frechet(a, b), rel=1e-3)


def test_polar_and_equatorial_fid_pool_cube_faces(scores, monkeypatch):
    def features(x):  # of the top left and the bottom right, so a face that is turned or mirrored would show
        return torch.cat([x[..., :16, :16].mean((2, 3)), x[..., 16:, 16:].mean((2, 3))], 1)

    def of_faces(images, names):
        cubes = [py360convert.e2c(np.array(image) / 127.5 - 1, 32, cube_format="dict") for image in images]
        return features(torch.tensor(np.stack([cube[name] for cube in cubes for name in names])).permute(0, 3, 1, 2))

    monkeypatch.setattr(Networks, "inception", staticmethod(features))
    a, b = write("a", scenes(range(8))), write("b", scenes(range(8, 18)))
    expected = {
        name: their_frechet(of_faces(a, faces).numpy(), of_faces(b, faces).numpy())
        for name, faces in {"fid_pole": "UD", "fid_equ": "FRBL"}.items()
    }
    assert scores("a", "fid_pole,fid_equ", "--reference", "b") == pytest.approx(expected, rel=0.03)


class WrappedConv(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride, margin):
        super().__init__()
        self.margin, self.conv2d = margin, nn.Conv2d(inputs, outputs, kernel, stride)

    def forward(self, x):
        x = np.pad(x, [(0, 0), (0, 0), (self.margin,) * 2, (0, 0)])
        return self.conv2d(torch.from_numpy(np.pad(x, [(0, 0)] * 3 + [(self.margin,) * 2], "wrap")))


def faed_encoder():
    """Layer by layer, with the checkpoint's names."""
    layers, widths = {"downconv1_rgb": WrappedConv(3, 32, 9, 1, 4)}, [32, 64, 128, 128, 128, 128]
    for level, kernel in enumerate([9, 7, 5, 3, 3], 1):
        width, wider = widths[level - 1 : level + 1]
        block = {f"conv{i}": WrappedConv(width, width, kernel, 1, kernel // 2) for i in (1, 2)}
        layers[f"downres{level}_rgb"] = nn.ModuleDict(block | {f"batchnorm{i}": nn.BatchNorm2d(width) for i in (1, 2)})
        down = {"conv1": WrappedConv(width, wider, 4, 2, 1), "batchnorm1": nn.BatchNorm2d(wider)}
        layers[f"downconv{level + 1}_rgb"] = nn.ModuleDict(down)
    return jiggle(nn.ModuleDict(layers | {"fuse": WrappedConv(128, 128, 3, 1, 1)}))


@torch.no_grad()
def faed_features(encoder, images):
    x = pixels(images) / 127.5 - 1
    for name, layer in encoder.items():
        h = layer(x) if isinstance(layer, WrappedConv) else layer.batchnorm1(layer.conv1(x)).relu()
        x = layer.batchnorm2(layer.conv2(h)) + x if "res" in name else h
    return (x.mean(3).numpy() * np.cos(np.linspace(np.pi / 2, -np.pi / 2, x.shape[2]))).reshape(len(x), -1)


def test_faed(scores, monkeypatch):
    monkeypatch.setattr("canvas360.metrics.faed.HEIGHT", 128)
    a, b, encoder = write("a", scenes(range(2), 128)), write("b", scenes(range(2, 4), 128)), faed_encoder()
    assert (len(encoder.state_dict()), sum(each.numel() for each in encoder.parameters())) == (109, 3_086_592)
    for norm in (each for each in encoder.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.2, 1)
    state = {f"net.encoder.{key}": value for key, value in encoder.state_dict().items()}
    torch.save({"state_dict": state | {"net.decoder.x": torch.ones(1)}, "hyper_parameters": {"lr": 1e-4}}, "faed.ckpt")
    expected = few_rows_frechet(faed_features(encoder, a), faed_features(encoder, b))
    assert scores("a", "faed", "--reference", "b", "--faed", "faed.ckpt")["faed"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_inception_score(scores):
    from torchmetrics.image.inception import InceptionScore
    from torchvision import models, transforms

    model = models.resnet18(num_classes=365).eval()
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.Resize((256, 256)), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    inputs = torch.stack([transforms.Compose(steps)(image) for image in write("a", scenes(range(6), 160))])
    model.fc.weight *= 10
    model.fc.bias -= model(inputs).mean(0)  # so that the pictures' classes differ
    state = {f"module.{key}": value for key, value in model.state_dict().items() if "num_batches" not in key}
    torch.save({"state_dict": state, "arch": "resnet18"}, "places.pth.tar", _use_new_zipfile_serialization=False)
    theirs = InceptionScore(model, splits=1)
    theirs.update(inputs)
    found = scores("a", "is", "--places365", "places.pth.tar")["is"]
    assert found == pytest.approx(float(theirs.compute()[0]), rel=0.01) and found > 1.2


@torch.no_grad()
def test_clip_score(scores, flux):
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

    tokenizer, small = CLIPTokenizer.from_pretrained(flux / "tokenizer"), {"hidden_size": 24, "num_hidden_layers": 1}
    text = small | {"vocab_size": len(tokenizer), "eos_token_id": 2, "bos_token_id": 0}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=small, projection_dim=3)).eval()
    processor = CLIPProcessor(CLIPImageProcessor(), tokenizer)
    model.save_pretrained("clip"), processor.save_pretrained("clip")
    images, captions = write("a", scenes(range(6))), ["a room", "a lawn", "sky", "zoo", "q", "very " * 99 + "long"]
    for index, caption in enumerate(captions):
        Path(f"a/{index}.txt").write_text(caption)
    logits = model(**processor(images, captions, padding=True, truncation=True, return_tensors="pt")).logits_per_text
    cosines = logits.diag() / model.logit_scale.exp()
    assert cosines.min() < 0 < cosines.max()
    assert scores("a", "clip", "--clip", "clip")["clip"] == pytest.approx(float(100 * cosines.relu().mean()), rel=1e-3)


@torch.no_grad()
def test_dino_distance_rises_with_blur(scores):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    model = Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=2, num_attention_heads=2)).eval()
    model.save_pretrained("dino")
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = BitImageProcessor(size={"height": 224, "width": 224}, do_center_crop=False, **imagenet)
    true, found = write("true", [to_image(make_texture(seed, 64)) for seed in range(5)]), []
    for radius in (2, 4, 8):
        made = write(f"blur{radius}", [image.filter(ImageFilter.GaussianBlur(radius)) for image in true])
        found.append(scores(f"blur{radius}", "fd_dino", "--reference", "true", "--dino", "dino")["fd_dino"])
    a, b = (model(**processor(images, return_tensors="pt")).last_hidden_state[:, 0] for images in (made, true))
    assert found[-1] == pytest.approx(few_rows_frechet(a, b), rel=0.03)
    assert found[0] < found[1] < found[2]


def test_lpips(scores, monkeypatch):
    from torchmetrics.functional.image import learned_perceptual_image_patch_similarity as their_lpips
    from torchvision import models

    trunk = models.alexnet(num_classes=1)
    monkeypatch.setattr(models, "alexnet", lambda weights: trunk)
    a, b = write("a", scenes(range(3))), write("b", scenes(range(3, 6)))
    expected = float(their_lpips(pixels(a) / 255, pixels(b) / 255, "alex", normalize=True))
    assert scores("a", "lpips", "--reference", "b")["lpips"] == pytest.approx(expected, rel=1e-4) and expected > 0.01


def test_brisque_and_niqe_are_pyiqas(scores, monkeypatch, tmp_path):
    pyiqa = pytest.importorskip("pyiqa", reason="its licence is non-commercial, so it is installed only on request")
    monkeypatch.setattr("pyiqa.utils.download_util.DEFAULT_CACHE_DIR", str(tmp_path))
    torch.save((torch.randn(5, 1) * 50, torch.rand(5, 36) - 1), "brisque_svm_weights.pth")
    scipy.io.savemat("niqe_modelparameters.mat", {"mu_prisparam": np.ones((1, 36)), "cov_prisparam": np.eye(36)})
    write("a", [to_image(make_texture(seed, 192)) for seed in range(2)])
    theirs = {name: pyiqa.create_metric(name, device="cpu") for name in ("brisque", "niqe")}
    expected = {name: np.mean([float(metric(f"a/{i}.png")) for i in range(2)]) for name, metric in theirs.items()}
    assert scores("a", "brisque,niqe") == pytest.approx(expected, rel=1e-4)

    write("flat", [Image.new("RGB", (384, 192))])
    with pytest.raises(SystemExit, match="brisque has no value for flat/0.png"):
        scores("flat", "brisque")

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    torch.save(Trap(), "brisque_svm_weights.pth")  # which pyiqa, left alone, loads with weights_only=False
    with pytest.raises(SystemExit, match="more than tensors"):
        scores("a", "brisque")
    assert not Path("unpickled").exists()


@pytest.mark.filterwarnings("ignore")
def test_q_align_runs_through_pyiqas_own_class(scores):
    """The expected scores come from the model as it was built, with no bias on attention, as nothing is masked."""
    pytest.importorskip("pyiqa", reason="its licence is non-commercial, so it is installed only on request")
    pytest.importorskip("icecream", reason="pyiqa's Q-Align imports it")
    from pyiqa.archs.q_align.modeling_mplug_owl2 import MPLUGOwl2Config, MPLUGOwl2LlamaForCausalLM
    from transformers import CLIPImageProcessor, LlamaTokenizer

    folder = "q-future/one-align"  # a folder of this name comes before the hub
    tokenizer = LlamaTokenizer({piece: i for i, piece in enumerate(["<unk>", "<s>", "</s>", *"▁" + ascii_letters])}, [])
    tokenizer.add_tokens(["excellent", "good", "fair", "poor", "bad"])
    tokenizer.save_pretrained(folder)
    CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28).save_pretrained(folder)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {
        "visual_model": small | {"image_size": 28},
        "visual_abstractor": small | {"encoder_hidden_size": 16, "grid_size": 2, "num_learnable_queries": 64},
    }
    model = MPLUGOwl2LlamaForCausalLM(MPLUGOwl2Config(vision, vocab_size=len(tokenizer), **small))
    for matrix in (weight for weight in model.parameters() if weight.ndim > 1):
        matrix.data.normal_(0, 0.3)
    for weight in model.parameters():  # not model.half(): loading leaves RoPE's frequencies in float32
        weight.data = weight.data.half()
    model.eval().save_pretrained(folder)
    model.get_model().visual_abstractor.invert_attention_mask = lambda mask: 0 * mask[:, None, None].half()

    images = write("a", [*scenes([0]), Image.new("RGB", (128, 64), "blue")])
    by_task = {
        task: torch.cat([model.score([image], task) for image in images]).float() for task in ("quality", "aesthetic")
    }
    expected = {f"qa_{task}": float(each.mean()) for task, each in by_task.items()}
    assert scores("a", "qa_quality,qa_aesthetic") == pytest.approx(expected, abs=1e-4)
    assert torch.pdist(torch.cat(list(by_task.values()))[:, None]).min() > 0.001  # the task and the picture both count
