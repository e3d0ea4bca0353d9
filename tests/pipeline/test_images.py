import io
import shutil

import duckdb
import models
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from transformers.image_utils import load_image

import paring
from paring.data.rows import read_rows
from paring.data.split import split_rows
from paring.sources.preprocessor import read_preprocessor

CLASSES = {0: "red, crimson", 1: "green", 2: "blue"}


def photo(seed, size=(50, 41)):
    pixels = np.random.default_rng(seed).integers(120, size=(6, 6, 3), dtype=np.uint8)
    pixels[..., seed % 3] += 120
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed in range(120):
        path = folder / ("Crimson", "green", "blue")[seed % 3] / f"{seed:03}.PNG"
        path.parent.mkdir(exist_ok=True)
        photo(seed).save(path)
    (folder / "green/._hidden.png").write_text("what macOS leaves")
    return folder


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """It has really learned the colours."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic", id2label=CLASSES
    )
    model = transformers.ResNetForImageClassification(config)
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    pixels = processor([photo(seed) for seed in range(300, 330)], return_tensors="pt")
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        model(**pixels, labels=torch.arange(30) % 3).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("resnet")
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def made(resnet, photos, tmp_path_factory):
    result = paring.quantize(resnet, photos, activation_bits=4, effort="low", time="2m")
    return result, result.save(tmp_path_factory.mktemp("made") / "out")


def test_a_folder_of_classes_is_judged_by_its_subfolders_and_the_ends_keep_8_bits(made):
    report = made[0].report
    assert (report.quality.metric, report.quality.original, report.quality.compressed) == ("accuracy", 100, 100)
    assert [(it.weight_bits, it.activation_bits) for it in report.modules] == [(8, 8), *[(4, 4)] * 5, (8, 8)]
    assert report.quality.closeness["Agreement, %"] == 100
    assert 0 < report.quality.closeness["KL divergence, nats"] < 0.01


def test_folders_tables_of_paths_parquet_and_open_images_give_the_same_answers(made, photos, tmp_path, command):
    predictor, files = paring.load(made[1]), sorted(photos.glob("blue/*"))[:5]
    expected = predictor.outputs([Image.open(file) for file in files])
    (tmp_path / "some").mkdir()
    for file in files:
        shutil.copy(file, tmp_path / "some")
    pd.DataFrame({"id": range(5), "Photo": [f"some\\{it.name}" for it in files]}).to_csv(tmp_path / "t.csv", sep=";")
    stored = pd.DataFrame({"bytes": [file.read_bytes() for file in files], "name": [file.name for file in files]})
    duckdb.from_df(stored).write_parquet(str(tmp_path / "plain.parquet"))
    duckdb.from_df(stored).select("{'bytes': bytes, 'path': name} AS image").write_parquet(
        str(tmp_path / "hub.parquet")
    )
    arrays = np.stack([Image.open(file) for file in files])
    for data in (*(tmp_path / name for name in ("some", "t.csv", "plain.parquet", "hub.parquet")), files, arrays):
        np.testing.assert_array_equal(predictor.outputs(data), expected)
    assert list(predictor.predict(str(files[0]))) == ["blue"]
    assert (
        list(pd.read_csv(io.StringIO(command("predict", made[1], "--data", tmp_path / "some")[1])).label)
        == ["blue"] * 5
    )


def test_the_folder_reopens_in_torch_and_in_transformers_processor(made):
    images = [photo(seed) for seed in range(500, 520)]
    pixels = transformers.AutoImageProcessor.from_pretrained(made[1])(images, return_tensors="pt")
    logits = paring.load_torch(made[1])(**pixels).detach()
    torch.testing.assert_close(logits, made[0].model(**pixels), atol=0, rtol=0)
    assert np.median(np.abs(paring.load(made[1]).outputs(images) - logits.numpy())) < 1e-4


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 64}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": {"height": 48, "width": 32}}),
        ("CLIP", {}),
        ("DeiT", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {}),
        ("Levit", {}),
    ],
)
def test_grey_transparent_and_rotated_photos_get_the_processors_own_pixels(kind, settings, tmp_path):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    rotated = Image.Exif()
    rotated[0x0112] = 6
    photo(1, (333, 120)).convert("L").save(tmp_path / "grey.jpg")
    photo(2, (90, 275)).convert("RGBA").save(tmp_path / "clear.png")
    photo(3, (400, 300)).save(tmp_path / "rotated.jpg", exif=rotated)
    inputs = read_preprocessor(processor)
    for picture in read_rows(tmp_path, images=True).inputs["image"]:
        expected = processor(load_image(str(tmp_path / picture.name)), return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(inputs.pixels(picture.open()), expected, atol=1e-5)


def test_a_processor_that_does_more_is_refused_not_guessed():
    class Mirroring(transformers.ViTImageProcessorPil):
        def __call__(self, image, **settings):
            return super().__call__(ImageOps.mirror(image), **settings)

    with pytest.raises(paring.InputError, match="does more than resize"):
        read_preprocessor(Mirroring())


@pytest.mark.parametrize("damage", [lambda content: content[: len(content) // 2], lambda _: b"text"])
def test_an_unreadable_image_is_named_before_any_long_work(resnet, photos, tmp_path, command, damage, monkeypatch):
    monkeypatch.setattr("paring.pipeline.run.export_original", None)
    file = shutil.copytree(photos, tmp_path / "photos") / "green/004.PNG"
    file.write_bytes(damage(file.read_bytes()))
    status, _, error = command("quantize", resnet, "--data", tmp_path / "photos", "-o", tmp_path / "o")
    assert status == 2
    assert "green/004.PNG can't be read" in error


def test_pixels_of_another_size_than_the_processors_are_taken_as_arrays(resnet, tmp_path):
    pixels = torch.randn(80, 3, 24, 24)
    result = paring.quantize(resnet, pixels, weight_bits=8, effort="none", time="20s")
    outputs = paring.load(result.save(tmp_path / "o")).outputs(pixels)
    assert np.median(np.abs(outputs - result.model(pixels).numpy())) < 1e-4


def test_a_resized_copy_of_a_checked_photo_is_not_trained_on():
    data = read_rows([photo(seed, (200, 160)) for seed in range(100)], images=True)
    given = read_rows([photo(seed, (200, 160)).resize((153, 122)) for seed in range(20)], images=True)
    split = split_rows(data, given, np.random.default_rng(0))
    used = {picture.name for rows in (split.train, split.validation) for picture in rows.inputs["image"]}
    assert used == {picture.name for picture in data.inputs["image"][20:]}


def test_subfolders_that_are_no_classes_are_no_labels_and_compress_takes_a_vision_transformer(photos):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=32, patch_size=8))
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    pixels = processor([photo(seed) for seed in range(30)], return_tensors="pt")
    models.stirred(model).classifier.bias.data -= model(**pixels).logits.detach().mean(0)  # so that its answers vary
    report = paring.compress(model, photos, image_processor=processor, time="15s", max_drop=50).report
    assert report.quality.metric == "agreement"
    assert report.candidates[-1].quality.closeness["KL divergence, nats"] < 1


@pytest.mark.parametrize("task", [None, "embedding"])
def test_an_image_embedder_is_pruned_and_gives_its_pooled_output(task, device, tmp_path):
    config = transformers.Dinov2Config(hidden_size=48, num_hidden_layers=2, num_attention_heads=4, image_size=28)
    model = models.stirred(transformers.Dinov2Model(config))
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    noise = np.random.default_rng(0).integers(256, size=(200, 40, 40, 3), dtype=np.uint8)
    images = list(map(Image.fromarray, noise))
    result = paring.distill(tmp_path / "model", images, keep=0.9, time="1s", task=task, device=str(device))
    folder, pixels = result.save(tmp_path / "out"), processor(images[:20], return_tensors="pt")
    assert result.report.task == "image-embedding"
    assert {layer.unit for layer in result.report.layers} == {"heads", "neurons"}
    assert any(layer.after < layer.before for layer in result.report.layers)
    vectors, wanted = paring.load(folder).predict(images[:20]), model(**pixels).pooler_output.detach()
    assert torch.cosine_similarity(torch.from_numpy(vectors), wanted).mean() > 0.95
    np.testing.assert_allclose(paring.load_torch(folder)(**pixels).detach(), vectors, atol=1e-3)
