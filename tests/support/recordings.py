"""Generated sounds, audio files of them, and a tiny random Whisper."""

import io
import wave

import av
import numpy as np
import torch
import transformers

from rowmill.backends.model.audio import decode_audio
from tests.support.texts import WORDS

RATE = 16000
# By extension: FFmpeg's container and codec.
CODECS = {
    "wav": ("wav", "pcm_s24le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "vorbis"),
    "opus": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
}
LANGUAGES = ("en", "zh", "de")


def beeps(seconds, seed=0, rate=RATE):
    """Four beeps a second, each of its own pitch. They rise and fall as syllables do."""
    times = np.arange(round(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(200, 3000, int(seconds * 4) + 1)[(times * 4).astype(int)]
    return (0.3 * np.sin(2 * np.pi * pitches * times) * np.sin(4 * np.pi * times) ** 2).astype(np.float32)


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


def wav(samples, rate=RATE):
    """A mono 16-bit file, written without FFmpeg."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples * 32768).round().astype("<i2").tobytes())
    return file.getvalue()


def encoded(channels, extension, rate=RATE, codec=None, **options):
    """A file of [channels, samples], or of mono samples."""
    channels, (container, usual) = np.atleast_2d(channels).astype(np.float32), CODECS[extension]
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    with av.open(file := io.BytesIO(), "w", container, options=options) as output:
        stream = output.add_stream(codec or usual, rate, {"strict": "experimental"}, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def samples_of(data):
    return np.concatenate([np.zeros(0, np.float32), *decode_audio(data, RATE)])


def save_whisper(folder, is_multilingual=True, biases=None):
    """Saves a model with Whisper's order of special tokens, and returns it. `biases` are added to logits, by token."""
    controls = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm", "startofprev", "nospeech"]
    special = [f"<|{name}|>" for name in ("endoftext", *controls, "notimestamps")]
    ids = {name: index for index, name in enumerate([*(f"Ġ{word}" for word in WORDS[:16]), *special])}
    end, start = ids["<|endoftext|>"], ids["<|startoftranscript|>"]
    tokens = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    tokens |= {"suppress_tokens": [1, *range(start, len(ids) - 1)], "begin_suppress_tokens": [end]}
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 32}
    sizes |= {"encoder_attention_heads": 1, "decoder_attention_heads": 2, "max_target_positions": 24}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=len(ids) + 1501, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "encoder.embed_positions" not in name:
                weight.normal_(0, (4 if "encoder_attn" in name else 2) / weight[0].numel() ** 0.5)
        # The last states' first value is always 1, so the head's first column is a bias. No state reads that column.
        norm, bias = model.model.decoder.layer_norm, model.proj_out.weight[:, 0]
        norm.weight[0], norm.bias[0] = 0, 1
        bias[: len(ids)], bias[len(ids) :] = 0, -5 - torch.arange(1501) / 400
        for name, value in (biases or {}).items():
            bias[slice(len(ids), None) if name == "timestamps" else ids[f"<|{name}|>"]] += value
    if is_multilingual:
        tokens["lang_to_id"] = {f"<|{code}|>": ids[f"<|{code}|>"] for code in LANGUAGES}
        tokens["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")}
        tokens["forced_decoder_ids"] = [[1, None], [2, ids["<|transcribe|>"]]]
    tokens |= {"no_timestamps_token_id": len(ids) - 1, "max_initial_timestamp_index": 50, "max_length": 24}
    model.generation_config = transformers.GenerationConfig(is_multilingual=is_multilingual, **tokens)
    model.save_pretrained(folder)
    transformers.WhisperTokenizer(ids, [], extra_special_tokens=special[1:]).save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    return model
