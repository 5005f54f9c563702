import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoImageProcessor

from tests.support.encoders import file_of, picture, saved

CLASSIFY = {"kind": "classify", "top_n": 2}
needs_vision = pytest.mark.skipif(not os.environ.get("ROWMILL_TEST_VISION"), reason="part of make test-vision")


@pytest.fixture
def pictures(mill):
    (mill.folder / "pictures").mkdir()
    found = [picture(seed, (40 + seed, 300)) for seed in range(3)]
    for index, image in enumerate(found):
        image.save(mill.folder / f"pictures/{index}.PNG")
    return found


def run_on_folder(mill, task, model="model", uri="pictures"):
    return mill.run(input={"uri": uri}, model={"uri": model}, task=task)


def assert_classifies(run, logits):
    best = logits.softmax(-1).max(-1)
    assert run["out_label_index"] == best.indices.tolist()
    assert run["out_score"] == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["ViT", "ResNet", "DeiT", "Beit", "Segformer"])
def test_transformers_models_on_a_folder(mill, pictures, name):
    model = saved(mill.folder / "model", f"{name}ForImageClassification", num_labels=5)
    pixels = AutoImageProcessor.from_pretrained(mill.folder / "model", backend="pil")(pictures, return_tensors="pt")
    logits = model(**pixels).logits
    assert_classifies(run_on_folder(mill, CLASSIFY), logits)
    embedded = run_on_folder(mill, {"kind": "embed"}, uri="pictures/*.PNG")
    torch.testing.assert_close(model.classifier(torch.tensor(embedded["out_embedding"])), logits, atol=1e-4, rtol=1e-4)
    assert [path[-5:] for path in embedded["image"]] == ["0.PNG", "1.PNG", "2.PNG"]


def test_cells_may_be_paths_bytes_or_structs_and_bad_ones_fail_alone(mill, pictures):
    saved(mill.folder / "model", "ViTForImageClassification")
    expected, data = run_on_folder(mill, CLASSIFY)["out_score"], list(map(file_of, pictures))
    columns = {
        "paths": ["pictures/0.PNG", str(mill.folder / "pictures/1.PNG"), "pictures/none.png"],
        "blobs": [data[0], data[1], data[2][:200]],
        "structs": [{"bytes": data[0], "path": "x"}, {"bytes": None, "path": "pictures/1.PNG"}, None],
    }
    pq.write_table(pa.table(columns), mill.folder / "rows.parquet")
    for column, code in zip(columns, ["missing_image", "bad_image", "null_value"], strict=True):
        run = run_on_folder(mill, CLASSIFY | {"image_column": column}, uri="rows.parquet")
        assert run["out_score"][:2] == pytest.approx(expected[:2], abs=1e-5)
        assert run.error_codes == [None, None, code]


def test_a_cell_points_only_under_the_input_or_a_listed_root(mill, pictures):
    saved(mill.folder / "model", "ViTForImageClassification")
    (mill.folder / "pic").mkdir()
    (mill.folder / "pic/link.png").symlink_to(mill.folder / "pictures/0.PNG")
    outside = str(mill.folder / "pictures/0.PNG")
    cells = [
        "../pictures/0.PNG",
        outside,
        f"file://{outside}",
        "link.png",
        f"simplecache::file://{outside}",
        "memory://a.png",
    ]
    mill.write_rows([{"file": cell} for cell in cells], "pic/rows.jsonl")
    task = CLASSIFY | {"image_column": "file"}
    assert run_on_folder(mill, task, uri="pic").error_codes == ["image_outside_roots"] * 6
    listed = run_on_folder(mill, task | {"image_roots": ["pictures"]}, uri="pic")
    assert listed.error_codes == [None] * 4 + ["image_outside_roots"] * 2


def test_an_image_replaced_in_place_is_computed_again(mill, pictures):
    saved(mill.folder / "model", "ViTForImageClassification")
    rows = [{"file": f"pictures/{index}.PNG"} for index in range(3)]
    settings = {"model": {"uri": "model"}, "task": CLASSIFY | {"image_column": "file"}}
    assert [mill.run(rows, "out", **settings).result.rows_computed for _ in range(2)] == [3, 0]
    picture(9).save(mill.folder / "pictures/1.PNG")
    assert mill.run(rows, "out", **settings).result.rows_computed == 1


@needs_vision
@pytest.mark.parametrize(
    "name",
    ["alexnet", "resnet18", "wide_resnet50_2", "squeezenet1_1", "mobilenet_v3_small", "mnasnet0_5", "efficientnet_b2"],
)
def test_torchvision(mill, pictures, monkeypatch, name):
    """With random weights, put where torchvision would have downloaded the real ones."""
    from torchvision import models

    monkeypatch.setenv("TORCH_HOME", str(mill.folder))
    weights, model = models.get_model_weights(name).DEFAULT, models.get_model(name)
    pixels = torch.stack([weights.transforms()(image) for image in pictures])
    for module in model.modules():
        module.momentum = 1.0
    model(pixels)  # Sets the norms' statistics, without which a random network's output vanishes.
    (mill.folder / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.eval().state_dict(), mill.folder / "hub/checkpoints" / weights.url.rpartition("/")[2])
    run, logits = run_on_folder(mill, CLASSIFY, f"torchvision:{name}"), model(pixels)
    assert_classifies(run, logits)
    assert run["out_score"] == pytest.approx(logits.softmax(-1).amax(-1).tolist(), rel=1e-4)
    assert run["out_label"] == [weights.meta["categories"][index] for index in run["out_label_index"]]
    assert run_on_folder(mill, {"kind": "embed"}, f"torchvision:{name}").result.rows_failed == 0


@needs_vision
def test_timm(mill, pictures):
    import timm

    name = "timm/resnet18.a1_in1k"
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack(list(map(transform, pictures)))
    assert_classifies(run_on_folder(mill, CLASSIFY, name), model(pixels))
    expected = model.forward_head(model.forward_features(pixels), pre_logits=True)
    torch.testing.assert_close(torch.tensor(run_on_folder(mill, {"kind": "embed"}, name)["out_embedding"]), expected)
