"""A folder gives the model that transformers, PEFT or sentence-transformers would load from it."""

import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoTokenizer

from rowmill.schemas import JobError
from tests.support.encoders import saved
from tests.support.models import generate_alone, load_reference, random_model, token_logprobs, tokenizer_of, with_lora
from tests.support.texts import BOS, VOCABULARY, byte_level_tokenizer, prompts
from tests.support.vision_language import saved_model

pytestmark = pytest.mark.usefixtures("in_float32")

TEXTS = prompts(3, longest=6)
MODEL, EMBED = {"uri": "model"}, {"kind": "embed"}


@pytest.fixture
def folder(mill):
    return shutil.copytree(mill.model, mill.folder / "model")


def greedy(model, tokenizer, texts=TEXTS, **options):
    return [generate_alone(model, tokenizer.encode(text), 8, **options)[0] for text in texts]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("batching", ["packed", "left_pad"])
@pytest.mark.parametrize("beside_weights", [True, False])
def test_an_adapter_in_the_models_folder(mill, batching, beside_weights):
    folder = mill.folder / "model"
    if beside_weights:
        shutil.copytree(mill.model, folder)
    with_lora(mill.model, folder)
    tokenizer = tokenizer_of(mill.model)
    expected = greedy(load_reference(folder), tokenizer)
    assert expected != greedy(load_reference(mill.model), tokenizer)
    assert mill.run(TEXTS, model=MODEL, hardware={"batching": batching})["out_token_ids"] == expected


def test_an_adapter_brings_its_tokenizer_and_its_tokens(mill):
    tokenizer, model, adapter = byte_level_tokenizer(adds_bos=True), load_reference(mill.model), mill.folder / "adapter"
    tokenizer.add_tokens(["<grain>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(adapter, save_embedding_layers=True)
    tokenizer.save_pretrained(adapter)
    texts = [f"<grain>{text}" for text in TEXTS]
    expected = greedy(AutoPeftModelForCausalLM.from_pretrained(adapter), tokenizer, texts)
    assert mill.run(texts, model={"adapter": "adapter"})["out_token_ids"] == expected


def test_an_adapter_whose_base_is_elsewhere(mill):
    with_lora(mill.model, mill.folder / "model")
    edit(mill.folder / "model/adapter_config.json", base_model_name_or_path="/trainer/base")
    with pytest.raises(JobError, match=r"and the adapter as model\.adapter"):
        mill.run(TEXTS, model=MODEL)
    assert mill.run(TEXTS, model={"adapter": "model"}).result.ok


def test_an_end_token_that_only_the_tokenizer_names(mill, folder):
    model, tokenizer = load_reference(folder), byte_level_tokenizer()
    end = greedy(model, tokenizer)[0][3]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    tokenizer.save_pretrained(folder)
    expected = greedy(model, AutoTokenizer.from_pretrained(folder), TEXTS[:1], eos_token_id=[1, end], pad_token_id=1)
    run = mill.run(TEXTS[:1], model=MODEL)
    assert (run["out_token_ids"], run["out_finish_reason"]) == (expected, ["eos"])


@pytest.mark.parametrize("kind", ["score", "generate", "embed"])
def test_a_token_without_an_embedding_is_its_rows_error(mill, folder, kind):
    tokenizer = byte_level_tokenizer(chat=True)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|picture|>"]})
    tokenizer.save_pretrained(folder)
    assert tokenizer.encode("<|picture|>") == [VOCABULARY]
    run = mill.run(["the mill", "a <|picture|>"], model=MODEL, task={"kind": kind})
    assert run.error_codes == [None, "unknown_token"] and "<|picture|>" in run["out_error"][1]
    if kind == "score":
        expected = token_logprobs(load_reference(folder), [BOS, *tokenizer.encode("the mill")])
        assert run["out_logprob"][0] == pytest.approx(sum(expected), abs=1e-4)


@pytest.mark.parametrize("name", ["source.spm", "tekken.json", "additional_chat_templates/tool_use.jinja"])
def test_the_fingerprint_covers_every_file_of_a_tokenizer(mill, folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("{}")
    mill.run(TEXTS, "out", model=MODEL)
    (folder / name).write_text("{ }")
    with pytest.raises(JobError, match=r"tokenizer|chat template"):
        mill.run(TEXTS, "out", model=MODEL)


def test_a_hub_model_is_downloaded_by_its_index(mill, monkeypatch):
    model, published, cache = load_reference(mill.model), mill.folder / "published", mill.folder / "snapshots/c0ffee"
    model.save_pretrained(published, max_shard_size="100KB")
    byte_level_tokenizer().save_pretrained(published)
    index = published / "model.safetensors.index.json"
    for number, shard in enumerate(sorted(published.glob("model-*"))):
        index.write_text(
            index.read_text().replace(shard.name, shard.rename(published / f"layers-{number}.safetensors").name)
        )
    (published / "consolidated.safetensors").write_text("another export")
    cache.mkdir(parents=True)

    def snapshot(_, allow_patterns, **__):
        for file in published.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: str(cache / name))
    assert mill.run(TEXTS, model={"uri": "someone/mill"})["out_token_ids"] == greedy(model, tokenizer_of(mill.model))
    assert (cache / "layers-1.safetensors").exists() and not (cache / "consolidated.safetensors").exists()


@pytest.mark.parametrize("last", ["normalize", "pickled dense"])
def test_a_sentence_models_saved_settings(mill, last):
    saved(mill.folder / "base", "BertModel")
    stack = [modules.Transformer(str(mill.folder / "base")), modules.Pooling(48)]
    stack.append(modules.Normalize() if last == "normalize" else modules.Dense(48, 9))
    SentenceTransformer(modules=stack, device="cpu", truncate_dim=5).save(
        str(mill.folder / "model"), create_model_card=False, safe_serialization=last == "normalize"
    )
    edit(mill.folder / "model/config_sentence_transformers.json", truncate_dim=5)
    expected = SentenceTransformer(str(mill.folder / "model"), device="cpu").encode(TEXTS)
    assert expected.shape == (3, 5)
    np.testing.assert_allclose(mill.run(TEXTS, model=MODEL, task=EMBED)["out_embedding"], expected, atol=1e-4)


def test_a_sentence_model_that_takes_messages(mill, zoo):
    base = modules.Transformer(str(zoo.folder("llama", tokenizer={"chat": True})))
    base.tokenizer.pad_token = "</s>"
    theirs = SentenceTransformer(modules=[base, modules.Pooling(48, "lasttoken")], device="cpu")
    theirs.save(str(mill.folder / "model"), create_model_card=False)
    assert "message" in json.loads((mill.folder / "model/sentence_bert_config.json").read_text())["modality_config"]
    np.testing.assert_allclose(
        mill.run(TEXTS, model=MODEL, task=EMBED)["out_embedding"], theirs.encode(TEXTS), atol=1e-4
    )


@pytest.mark.parametrize("activation", [torch.nn.Identity, torch.nn.Sigmoid])
def test_a_cross_encoders_saved_activation(mill, activation):
    saved(mill.folder / "base", "BertForSequenceClassification", num_labels=1)
    CrossEncoder(str(mill.folder / "base"), activation_fn=activation(), device="cpu").save_pretrained(
        str(mill.folder / "model"), create_model_card=False
    )
    expected = CrossEncoder(str(mill.folder / "model"), device="cpu").predict([(text, "a mill") for text in TEXTS])
    run = mill.run(
        [{"prompt": text, "other": "a mill"} for text in TEXTS],
        model=MODEL,
        task={"kind": "classify", "pair_column": "other"},
    )
    assert run["out_score"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_cross_encoder_that_takes_messages(mill):
    random_model("llama").save_pretrained(mill.folder / "base")
    byte_level_tokenizer(chat=True).save_pretrained(mill.folder / "base")
    edit(mill.folder / "base/config.json", architectures=["LlamaForSequenceClassification"], pad_token_id=0)
    edit(mill.folder / "base/tokenizer_config.json", pad_token=tokenizer_of(mill.model).convert_ids_to_tokens(0))
    torch.manual_seed(0)
    theirs = CrossEncoder(str(mill.folder / "base"), num_labels=1, device="cpu")
    theirs.save_pretrained(str(mill.folder / "model"), create_model_card=False)
    rows = [{"prompt": text, "other": "a mill"} for text in TEXTS]
    with pytest.raises(JobError, match="two messages with the roles `query` and `document`"):
        mill.run(rows, model=MODEL, task={"kind": "classify", "pair_column": "other"})
    pairs = [[{"role": "query", "content": text}, {"role": "document", "content": "a mill"}] for text in TEXTS]
    run = mill.run([{"messages": pair} for pair in pairs], model=MODEL, task={"kind": "classify"})
    assert run["out_score"] == pytest.approx(theirs.predict([(text, "a mill") for text in TEXTS]).tolist(), abs=1e-4)


def test_a_causal_cross_encoder_can_choose(mill, folder):
    task = {"kind": "choose", "choices": ["mill", "river"]}
    kinds = [
        "sentence_transformers.base.modules.transformer.Transformer",
        "sentence_transformers.cross_encoder.modules.logit_score.LogitScore",
    ]
    (folder / "modules.json").write_text(
        json.dumps([{"type": kind, "path": path} for kind, path in zip(kinds, ["", "1_LogitScore"], strict=True)])
    )
    assert (
        mill.run(TEXTS, model=MODEL, task=task)["out_choice_logprobs"]
        == mill.run(TEXTS, task=task)["out_choice_logprobs"]
    )


def test_a_vision_language_model_embeds_as_its_text_model_does(mill, zoo):
    folder = saved_model(zoo.root, "idefics3")
    run = mill.run([{"ids": [5, 9, 7]}], model={"uri": str(folder)}, task=EMBED, prompt={"tokens_column": "ids"})
    states = AutoModel.from_pretrained(folder).text_model(torch.tensor([[5, 9, 7]])).last_hidden_state
    assert run["out_embedding"][0] == pytest.approx(states[0, -1].tolist(), abs=1e-4)


@pytest.mark.parametrize("pooling", ["mean", "max", "weightedmean"])
@pytest.mark.parametrize("kind", ["BertModel", "llama"])
def test_a_sentence_model_that_reads_its_prompt_and_does_not_pool_it(mill, kind, pooling):
    if kind == "BertModel":
        saved(mill.folder / "base", kind)
    base = modules.Transformer(str(mill.model if kind == "llama" else mill.folder / "base"))
    base.tokenizer.pad_token = base.tokenizer.pad_token or base.tokenizer.eos_token
    stack = [base, modules.Pooling(48, pooling, include_prompt=False)]
    theirs = SentenceTransformer(modules=stack, device="cpu", prompts={"q": "the mill "}, default_prompt_name="q")
    theirs.save(str(mill.folder / "model"), create_model_card=False)
    embeddings = mill.run(TEXTS, model=MODEL, task=EMBED)["out_embedding"]
    np.testing.assert_allclose(embeddings, theirs.encode(TEXTS, batch_size=1), atol=1e-4)


def test_an_end_token_that_only_a_wrappers_config_names(mill, zoo):
    folder = shutil.copytree(saved_model(zoo.root, "gemma3"), mill.folder / "model")
    first = mill.run(TEXTS[:1], model=MODEL)["out_token_ids"][0]
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", eos_token_id=[first[0]])
    assert mill.run(model=MODEL)["out_token_ids"] == [first[:1]] != [first]
