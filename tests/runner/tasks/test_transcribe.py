"""`transcribe` against transformers, and recordings through the rest of the runner."""

import base64
import shutil
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from rowmill.backends.model import audio
from rowmill.backends.torch.spectrograms import spectrogram_of
from rowmill.backends.torch.transcriber import _Recording
from rowmill.backends.torch.whisper import Whisper
from rowmill.runner import run_job, verify_output
from rowmill.runner.audit.dry_run import describe_dry_run, dry_run
from rowmill.runner.cli import main
from rowmill.runner.plan import recordings
from rowmill.runner.tasks.transcribe import TranscribeTask
from rowmill.schemas import JobError, load_job
from tests.support.marks import slow_except
from tests.support.mill import read_output
from tests.support.processes import running, wait_until
from tests.support.recordings import RATE, beeps, encoded, noise, samples_of, save_whisper, wav

CLIPS = {"input": {"uri": "clips"}, "task": {"kind": "transcribe"}}
# The mill gives a job without a kind a limit on new tokens.
NO_KIND = {"input": {"uri": "clips"}, "sampling": None}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    save_whisper(folder)
    return folder


@pytest.fixture
def clips(spawning_mill, whisper):
    """Gives the mill the tiny Whisper. Call it with files by name, or with a number of short recordings."""
    spawning_mill.model = whisper
    (folder := spawning_mill.folder / "clips").mkdir()

    def write(files):
        files = (
            files if isinstance(files, dict) else {f"{at:02}.wav": wav(beeps(1 + at / 4, at)) for at in range(files)}
        )
        for name, data in files.items():
            (folder / name).write_bytes(data)
        return folder

    return write


def generated(folder, samples, language=None):
    """transformers' segments for one recording, as far as they lie within it, and the language that it detects."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    processor, seconds = transformers.WhisperProcessor.from_pretrained(folder), len(samples) // 160 / 100
    whole = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    output = model.generate(features, language=language, return_timestamps=True, return_segments=True)
    segments = []
    for one in output["segments"][0]:
        # transformers ends a segment that the model has not closed at its opening timestamp, and we with its window.
        is_closed = one["tokens"][-1] > model.generation_config.no_timestamps_token_id
        start, end = (round(float(time), 2) for time in (one["start"], one["end"] if is_closed else one["start"] + 30))
        if start < seconds and (text := processor.decode(one["tokens"], skip_special_tokens=True).strip()):
            segments.append({"start": start, "end": min(seconds, end), "text": text})
    if not model.generation_config.is_multilingual:
        return segments, "en"
    return segments, language or processor.decode(model.detect_language(features)).strip("<|>")


@pytest.mark.parametrize("variant", slow_except(["auto"], ["auto", "de", "English-only"]))
def test_batches_of_short_and_long_recordings_equal_transformers(mill, clips, variant):
    if variant == "English-only":
        mill.model = mill.folder / "english"
        save_whisper(mill.model, is_multilingual=False)
    stereo = encoded([beeps(9, 1, 8000), beeps(9, 2, 8000)], "mp3", 8000)
    files = {"a.wav": wav(beeps(71.3)), "b.mp3": stereo, "c.flac": encoded(beeps(24, 3) + noise(24, 0.01), "flac")}
    clips(files)
    language = "de" if variant == "de" else None
    run = mill.run(input=CLIPS["input"], task={"kind": "transcribe", "language": language or "auto"})
    segments, languages = zip(
        *(generated(mill.model, samples_of(data), language) for data in files.values()), strict=True
    )
    assert (run["out_segments"], run["out_language"]) == (list(segments), list(languages))
    assert run["out_text"] == [" ".join(segment["text"] for segment in row) for row in segments]
    assert run["out_seconds"] == pytest.approx([71.3, 9, 24], abs=0.01)
    assert segments[0][-1]["end"] > 45 and len(set(run["out_text"])) == 3
    assert run.result.reproducibility == "batch"
    assert run.result.counters["step_rows"] > run.result.counters["steps"]


@pytest.mark.parametrize(
    ("sounds", "starts"),
    [
        ({1.5: 1}, [0]),
        ({10: 1}, [9.5]),
        ({28: 1}, [27.5]),
        ({29.97: 1}, [29.5]),
        ({70: 1}, [69.5]),
        ({0: 1, 28: 1}, [0, 27.5]),
        ({0: 1, 15: 1}, [0]),
        ({5: 0.01, 12: 1}, [4.5]),
    ],
)
def test_a_window_begins_shortly_before_sound_that_follows_a_long_pause(sounds, starts):
    """`sounds` has the volume of three seconds of beeps, by their start."""
    samples = noise(max(sounds) + 3.1, 1e-4)
    for second, volume in sounds.items():
        samples[round(second * RATE) :][: 3 * RATE] += volume * beeps(3)
    recording = _Recording("", spectrogram_of([samples], transformers.WhisperFeatureExtractor()), None, 3000)
    windows = []
    while not recording.is_done:
        windows.append((recording.seconds_at(0), recording.seconds_at(3000)))
        recording.advance(recording.frames)
    assert [start for start, _ in windows] == pytest.approx(starts, abs=0.1)
    assert all(any(start <= second and second + 3 <= end for start, end in windows) for second in sounds)


def test_a_folder_needs_no_format_and_no_task(mill, clips, capsys, log):
    silent = {"none.wav": wav(np.zeros(0)), "noise.wav": wav(noise(3, 1e-3)), "zero.wav": wav(np.zeros(40 * RATE))}
    clips({"a.wav": wav(beeps(2)), "bad.mp3": b"ID3 and no more", "cut.flac": encoded(beeps(4), "flac")[:9000]})
    clips(silent | {"paper.pdf": b"%PDF-1.7"})
    job = mill.job(out="out", **NO_KIND)
    plan = describe_dry_run(dry_run(load_job(job)))
    assert "0:00:49 in all" in plan and "reproducibility `batch`" in plan and "1 x bad_audio" in plan
    run = mill.run(out="out", **NO_KIND)
    assert run.error_codes == [None, "bad_audio", "bad_audio", None, None, None]
    assert run["out_text"][0] and run["out_text"][1:] == [None, None, "", "", ""]
    assert run["out_segments"][3:] == [[]] * 3 and run["out_language"][3:] == [None] * 3
    assert run.notices == {"skipped_pdfs": 1}
    assert main(["show", str(run.folder), "--columns", "out_segments"]) == 0
    assert run["out_segments"][0][0]["text"].split()[0] in capsys.readouterr().out
    assert main(["try", str(job), "task.language=zh", "--rows", "1"]) == 0
    assert "zh" in capsys.readouterr().out


def test_which_files_of_a_mixed_folder_are_read(mill, clips, zoo):
    clips({"a.ogg": encoded([beeps(1)] * 2, "ogg"), "a.txt": b"some words\n"})

    def planned(**sections):
        plan = dry_run(load_job(mill.job(**sections)))
        return plan["columns"][0], plan["input_rows"], plan["notices"]["skipped_formats"]["message"].split()[8]

    llama = {"uri": str(zoo.folder("llama"))}
    assert planned(**CLIPS) == ("audio", 1, "a.txt.")
    assert planned(input={"uri": "clips"}, model=llama)[1:] == (1, "a.ogg.")
    assert planned(input={"uri": "clips", "format": "documents"}, model=llama, prompt={"column": "text"})[2] == "a.ogg."
    with pytest.raises(JobError, match="holds recordings, which embed cannot read"):
        mill.run(input={"uri": "clips/*.ogg"}, model=llama, task={"kind": "embed"})
    with pytest.raises(JobError, match="Recordings need a Whisper model"):
        mill.run(model=llama, **CLIPS)


def test_a_replaced_file_is_computed_again(mill, clips):
    folder = clips(3)
    first = mill.run(out="out", **CLIPS)
    report = verify_output(first.folder)
    assert report["ok"] and "bit for bit" in str(report)
    clips({"01.wav": wav(beeps(1.25, 7) + noise(1.25, 0.01))})
    (folder / "02.wav").rename(folder / "03.wav")
    second = mill.run(out="out", **CLIPS)
    assert (second.result.rows_computed, second.result.rows_reused, second.result.reproducibility) == (1, 2, "none")
    assert second["out_segments"][1] != first["out_segments"][1]
    assert verify_output(second.folder)["ok"]
    (folder / "00.wav").unlink()
    assert "row 0: its key is not that of its input" in str(verify_output(second.folder)["problems"])


@pytest.mark.slow
def test_verify_notices_rows_that_the_model_did_not_write(mill, clips, monkeypatch):
    clips(1)
    decode = Whisper.decode

    def with_another_word(self, windows):
        return [one._replace(tokens=[one.tokens[0], 1, *one.tokens[1:]]) for one in decode(self, windows)]

    with monkeypatch.context() as patched:
        patched.setattr(Whisper, "decode", with_another_word)
        run = mill.run(**CLIPS)
    assert "out_text is" in str(verify_output(run.folder)["problems"])
    cells = TranscribeTask.cells
    monkeypatch.setattr(TranscribeTask, "cells", lambda *arguments: cells(*arguments) | {"text": "another"})
    assert "not that of its segments" in str(verify_output(mill.run(**CLIPS).folder)["problems"])


def test_cells_of_paths_and_bytes(mill, clips):
    data, outside = wav(beeps(1)), mill.folder / "outside.wav"
    folder = clips({"a.wav": data})
    outside.write_bytes(data)
    with (folder / "huge.wav").open("wb") as sparse:
        sparse.truncate(audio.MAX_BYTES + 1)
    paths = [
        "a.wav",
        "data:audio/wav;base64," + base64.b64encode(data).decode(),
        "../outside.wav",
        "gone.wav",
        "huge.wav",
    ]
    cells = [{"bytes": data, "path": "x"}, *({"bytes": None, "path": path} for path in paths), None]
    pq.write_table(pa.table({"sound": cells, "id": range(7)}), folder / "metadata.parquet")
    run = mill.run(out="out", task={"audio_column": "sound"}, **NO_KIND)
    assert run.error_codes == [None] * 3 + ["audio_outside_roots", "missing_audio", "audio_too_large", "null_value"]
    assert len(set(run["out_text"][:3])) == 1 and not run.notices
    outside.write_bytes(wav(beeps(2)))
    clips({"a.wav": wav(beeps(3))})
    again = mill.run(out="out", task={"audio_column": "sound", "audio_roots": ["."]}, **NO_KIND)
    assert again["out_seconds"][:3] == [1, 3, 1]
    with pytest.raises(JobError, match=r"task\.audio_column: the input has no column `audio`\. Name one of sound, id"):
        mill.run(**CLIPS)


def test_frames(mill, clips, monkeypatch):
    monkeypatch.chdir(clips(1))
    job = {"model": {"uri": str(mill.model)}, "task": {"kind": "transcribe"}, "hardware": {"threads": 1}}
    frame = run_job(job, data=pd.DataFrame({"audio": ["00.wav"], "who": ["a"]}, index=[7])).to_pandas()
    assert frame["out_text"][7] == run_job(job, data=[wav(beeps(1))]).to_pandas()["out_text"][0] != ""


def test_decoded_samples_give_the_text_of_their_file(mill, clips):
    data = wav(beeps(1, rate=8000), 8000)
    clips({"a.wav": data})
    samples = (np.frombuffer(data[44:], "<i2") / 32768).tolist()
    cells = [(None, None, "clips/a.wav"), (samples, 8000, "gone.wav"), (samples, None, None), ([9000.0], 8000, None)]
    cells = [dict(zip(("array", "sampling_rate", "path"), cell, strict=True)) for cell in cells]
    pq.write_table(pa.table({"audio": cells, "other": [{"wave": [0.0]}] * 4}), mill.folder / "decoded.parquet")
    run = mill.run(input={"uri": "decoded.parquet"}, task=CLIPS["task"])
    assert run.error_codes == [None, None, "bad_value", "bad_value"]
    assert run["out_segments"][0] == run["out_segments"][1] != []
    other = mill.run(input={"uri": "decoded.parquet"}, task={"kind": "transcribe", "audio_column": "other"})
    assert "or {array, sampling_rate}" in other["out_error"][0]


def test_an_error_names_its_file_of_today(mill, clips):
    cut = encoded(beeps(4), "flac")[:9000]
    folder = clips({"a.mp3": b"ID3 and no more", "b.flac": cut, "c.flac": cut})

    def named():
        run = mill.run(out="out", **CLIPS)
        assert [error.partition(" The file is ")[2] for error in run["out_error"]] == run["audio"]
        assert verify_output(run.folder)["ok"]
        return run["path"]

    assert named() == ["a.mp3", "b.flac", "c.flac"]
    (folder / "c.flac").rename(folder / "d.flac")
    assert named() == ["a.mp3", "b.flac", "d.flac"]


def test_a_table_without_a_task_is_told_how_to_transcribe(mill, clips):
    folder = clips(1)
    for table, fix in (
        ("file_name,said\n00.wav,a", r"set task\.audio_column, or input\.format: audio"),
        ("audio,ref\n00.wav,a", r"set task\.audio_column"),
        ("audio\n00.wav", r"Set task\.kind: transcribe"),
    ):
        (folder / "metadata.csv").write_text(table)
        with pytest.raises(JobError, match=fix):
            mill.run(**NO_KIND)


@pytest.mark.slow
def test_wer_at_the_top_grades_the_transcript_and_a_later_step_needs_its_own(mill, clips, zoo):
    (clips(1) / "metadata.csv").write_text("audio,said\n00.wav,the mill")
    metrics = [{"kind": "wer", "target": "said"}]
    later = {"model": {"uri": str(zoo.folder("llama"))}, "prompt": {"column": "heard_text"}}
    later |= {"sampling": {"max_new_tokens": 2}}
    steps = {"heard": {"task": CLIPS["task"]}, "summary": later, "fixed": later | {"metrics": metrics}}
    result = mill.steps(None, steps, metrics=metrics, **NO_KIND)
    assert [name for name in steps if result.steps[name].metrics] == ["heard", "fixed"]


def test_a_transcript_feeds_later_steps(mill, clips, zoo):
    clips(2)
    llama = {"uri": str(zoo.folder("llama")), "dtype": "float32"}
    steps = {
        "heard": {},
        "timed": {"sql": "select audio, unnest(heard_segments, recursive := true) from heard"},
        "again": {"from": "heard", "task": {"language": "de"}},
        "pieces": {"from": "heard", "input": {"chunk": {"column": "heard_text", "tokens": 2}}, "model": llama}
        | {"prompt": {"column": "heard_text"}, "task": {"kind": "embed"}, "hardware": {"batching": "left_pad"}},
    }
    assert mill.steps(None, steps, **NO_KIND).ok
    heard, timed, again, pieces = (read_output(mill.folder / "out" / name) for name in steps)
    assert timed["text"].to_pylist() == [one["text"] for row in heard["heard_segments"].to_pylist() for one in row]
    assert again["again_language"].to_pylist() == ["de", "de"]
    assert "".join(pieces["heard_text"].to_pylist()).replace(" ", "") == "".join(timed["text"].to_pylist()).replace(
        " ", ""
    )


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"task": {"kind": "transcribe", "language": "english"}}, "task.language: the model does not know 'english'"),
        ({"task": {"kind": "embed", "language": "en"}}, "it applies to kind transcribe"),
        ({"prompt": {"system": "Be brief."}}, "prompt.system: a job on recordings has no prompt"),
        ({"sampling": {"temperature": 1}}, "transcribe samples nothing"),
        ({"hardware": {"backend": "jax"}}, "Use backend torch"),
        ({"hardware": {"batching": "packed"}}, "cannot be packed"),
    ],
)
def test_settings_that_cannot_be_honoured(mill, clips, sections, message):
    clips(1)
    with pytest.raises(JobError, match=message):
        mill.run(**CLIPS | sections)


def test_a_missing_extra_is_named(mill, clips, monkeypatch):
    clips(1)
    monkeypatch.setattr(audio, "find_spec", lambda name: None)
    with pytest.raises(JobError, match=r"task\.kind: it needs av\. Install rowmill with its `audio` extra"):
        mill.run(**CLIPS)


def test_large_files_get_small_parts(mill, clips, monkeypatch):
    clips({f"{at}.wav": wav(beeps(9 if at == 0 else 1)) for at in range(9)})
    monkeypatch.setattr(recordings, "_MAX_BYTES_PER_PART", 4 * 2 * RATE)
    assert dry_run(load_job(mill.job(**CLIPS)))["rows_per_part"] == 4


@pytest.mark.parametrize(
    ("biases", "code", "steps"), [({"nospeech": 30}, None, 1), ({"endoftext": -99, "timestamps": -99}, "cut_short", 6)]
)
def test_a_window_without_speech_is_dropped_and_one_that_loops_is_tried_again(mill, clips, biases, code, steps):
    clips(1)
    save_whisper(mill.folder / "biased", biases=biases)
    run = mill.run(model={"uri": "biased"}, **CLIPS)
    assert (run["out_text"], run.error_codes, run.result.counters["steps"]) == ([""], [code], steps)


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_halved(mill, clips, monkeypatch):
    clips(3)
    whole, decode = mill.run(**CLIPS), Whisper.decode

    def decode_one(self, windows):
        if len(windows) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(self, windows)

    monkeypatch.setattr(Whisper, "decode", decode_one)
    halved = mill.run(**CLIPS)
    assert (halved["out_text"], halved.result.reproducibility) == (whole["out_text"], "none")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types(mill, clips, dtype):
    clips(2)
    run = mill.run(model={"dtype": dtype}, **CLIPS)
    assert all(run["out_text"]) and run.manifest["model"]["dtype"] == dtype and verify_output(run.folder)["ok"]


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_table(spawning_mill, clips):
    clips({f"{at:02}.wav": wav(beeps(40 + at, at)) for at in range(24)})
    sections = CLIPS | {"output": {"rows_per_part": 2}}
    with running(spawning_mill.job(out="out", **sections)) as process:
        wait_until(lambda: any((spawning_mill.folder / "out/data").glob("*.parquet")))
        process.kill()
    resumed = spawning_mill.run(out="out", **sections)
    assert 0 < resumed.result.rows_reused < 24 and resumed.result.reproducibility == "batch"
    assert resumed.table.equals(spawning_mill.run(**sections).table)


@pytest.mark.slow
def test_whisper_tiny_writes_nothing_for_silence(mill, clips):
    times = np.arange(10 * RATE) / RATE
    sounds = [
        np.zeros(RATE),
        noise(30, 1e-4),
        noise(45, 1e-3),
        noise(10, 0.01),
        noise(10, 2e-3) * (1.1 + np.sin(2 * times)),
    ]
    clips({f"{at}.mp3": encoded(sound, "mp3") for at, sound in enumerate(sounds)})
    assert mill.run(model={"uri": "openai/whisper-tiny"}, **CLIPS)["out_text"] == [""] * len(sounds)
    theirs = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    assert theirs(np.zeros(RATE, np.float32), generate_kwargs={"num_beams": 1})["text"].strip()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to make speech")
def test_whisper_tiny_on_speech_equals_the_pipeline(mill, clips):
    def spoken(voice, text):
        return samples_of(subprocess.check_output(["espeak-ng", "--stdout", "-v", voice, text]))

    english, german = (
        spoken("en", "We met at the station on Tuesday morning."),
        spoken("de", "Guten Morgen, wie geht es Ihnen heute? Das Wetter ist schön."),
    )
    files = {"de.wav": wav(german), "en.wav": wav(english), "quiet.wav": wav(english / 100)}
    clips(files | {"then.wav": wav(np.concatenate([noise(60, 1e-4), german, noise(45, 1e-4)]))})
    run = mill.run(model={"uri": "openai/whisper-tiny"}, **CLIPS)
    theirs = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    expected = theirs(list(map(samples_of, files.values())), return_timestamps=True, generate_kwargs={"num_beams": 1})
    assert run["out_text"][:3] == [one["text"].strip() for one in expected]
    assert run["out_language"] == ["de", "en", "en", "de"] and "Tuesday" in run["out_text"][2]
    assert all(59 <= segment["start"] < 66 for segment in run["out_segments"][3]) and "Morgen" in run["out_text"][3]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to make speech")
def test_whisper_tiny_keeps_and_times_speech_after_a_long_pause(mill, clips):
    speech = samples_of(subprocess.check_output(["espeak-ng", "--stdout", "We met at the station on Tuesday morning."]))
    starts = [[27.5], [29.3], [70], [0, 28]]
    for at, seconds in enumerate(starts):
        samples = np.zeros(round(seconds[-1] * RATE) + len(speech), np.float32)
        for second in seconds:
            samples[round(second * RATE) :][: len(speech)] = speech
        clips({f"{at}.wav": wav(samples)})
    run = mill.run(model={"uri": "openai/whisper-tiny"}, **CLIPS)
    assert [text.count("Tuesday") for text in run["out_text"]] == list(map(len, starts))
    for segments, seconds in zip(run["out_segments"], starts, strict=True):
        assert [segment["start"] for segment in segments] == pytest.approx(seconds, abs=0.7)
