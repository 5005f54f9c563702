"""The word error rate, against jiwer's own figure for the whole corpus."""

import jiwer
import pytest

from rowmill.backends.model import audio
from rowmill.backends.types.results import EngineOutput, Failure, Segment, Transcription
from rowmill.runner import open_output
from rowmill.runner.cli import main
from rowmill.schemas import JobError
from tests.support import mill as mill_module
from tests.support.recordings import beeps, save_whisper, wav


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    save_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return folder


@pytest.fixture
def graded(mill, whisper, monkeypatch):
    """Runs a job on pairs of a target and what the model hears. It fails a row where it hears None."""

    def run(pairs, *metrics):
        files = {wav(beeps(0.1 + at / 100)): heard for at, (_, heard) in enumerate(pairs)}

        def result(request):
            if (heard := files[request.audio]) is None:
                return Failure(request.key, "bad_audio: it is damaged.")
            return Transcription(request.key, [Segment(0, 1, heard)], "en", 1)

        class Listener:
            def run(self, groups):
                return (EngineOutput([(group.id, result(one)) for one in group.requests]) for group in groups)

        monkeypatch.setattr(mill_module, "open_backend", lambda *_: Listener())
        for at, data in enumerate(files):
            (mill.folder / f"{at}.wav").write_bytes(data)
        rows = [{"audio": f"{at}.wav", "said": target} for at, (target, _) in enumerate(pairs)]
        metrics = [{"kind": "wer", "target": "said"} | metric for metric in metrics or [{}]]
        return mill.run(rows, model={"uri": str(whisper)}, task={"kind": "transcribe"}, metrics=metrics)

    return run


def test_errors_are_summed_over_all_words(graded):
    pairs = [
        ("the mill by the old river turns", "the mill by an old river turns"),
        ("flour", "a flower"),
        ("a b", None),
    ]
    pairs += [("", "thank you"), ("", "")]
    run = graded([*pairs, (None, "unknown")])
    (wer,) = run.result.metrics
    assert wer["value"] == jiwer.wer([said for said, _ in pairs], [heard or "" for _, heard in pairs]) == 7 / 10
    assert (wer["rows_failed"], wer["rows_left_out"], run.notices) == (1, 1, {"no_target": 1})
    assert 0 <= wer["low"] < wer["value"] < wer["high"]
    grades = open_output(run.folder).grades()
    assert grades["wer_rate"].to_pylist() == [1 / 7, 2, 1, 2, 0, None]
    assert grades["wer_verdict"].to_pylist() == [False, False, False, False, True, None]


def test_the_wrong_rows_are_those_with_errors(graded, capsys):
    run = graded([("perfect", "Perfect!"), ("one slip", "one ship"), ("", None)])
    assert main(["show", str(run.folder), "--wrong"]) == 0
    shown = capsys.readouterr().out
    assert "2 wrong rows" in shown and "ship" in shown and "perfect" not in shown
    assert main(["show", str(run.folder), "--columns", "wer_rate"]) == 0
    assert "0.5" in capsys.readouterr().out
    file = run.folder.parent / "wrong.csv"
    assert main(["export", str(run.folder), str(file), "--where", "not wer_verdict", "--columns", "audio"]) == 0
    assert file.read_text("utf-8-sig").replace('"', "").split() == ["audio", "1.wav", "2.wav"]


def test_normalisers(graded):
    pairs = [
        ("Mr. Lee won\N{RIGHT SINGLE QUOTATION MARK}t pay twenty-five.", "mister lee won't pay 25"),
        ("你好吗", "你好"),
    ]
    names = ("none", "basic", "english")
    run = graded(pairs, *({"normalize": name, "name": name} for name in names))
    assert [metric["value"] for metric in run.result.metrics] == pytest.approx([5 / 6, 4 / 9, 1 / 7])


def test_no_errors_have_an_interval_and_no_words_have_no_rate(graded):
    (perfect,) = graded([("a b", "A, b!"), ("c", "c")]).result.metrics
    assert perfect["value"] == perfect["low"] == 0 < perfect["high"]
    assert graded([("", "you")]).result.metrics[0]["value"] is None


def test_what_is_refused(graded, mill, monkeypatch):
    with pytest.raises(JobError, match="the target of row 0 is no text"):
        graded([(["a", "b"], "a b")])
    metrics = [{"kind": "wer", "target": "prompt"}]
    with pytest.raises(JobError, match=r"wer needs task\.kind transcribe or generate"):
        mill.run(["a"], task={"kind": "embed"}, metrics=metrics)
    monkeypatch.setattr(audio, "find_spec", lambda name: None)
    with pytest.raises(JobError, match=r"metrics\.0: it needs jiwer\. Install rowmill with its `audio` extra"):
        mill.run(["a"], metrics=metrics)


@pytest.mark.slow
def test_generated_texts(mill):
    rows = [{"prompt": text, "said": "the old mill"} for text in ("the mill", "a river")]
    metrics = [{"kind": "wer", "target": "said", "normalize": "none"}]
    run = mill.run(rows, sampling={"n": 2, "temperature": 1}, metrics=metrics)
    texts = [" ".join(text.split()) for text in run["out_text"]]
    assert run.result.metrics[0]["value"] == pytest.approx(jiwer.wer(run["said"], texts))
