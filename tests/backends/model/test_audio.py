"""Decoding recordings: formats, rates and channels, damage, limits, and files that name other files."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from rowmill.backends.model import audio
from rowmill.backends.model.audio import duration_of
from rowmill.schemas.errors import RowError
from tests.support.recordings import CODECS, RATE, beeps, encoded, noise, samples_of, wav

RATES = {"wav": 96000, "flac": 11025, "mp3": 44100, "m4a": 22050, "ogg": 32000, "opus": 48000, "webm": 48000}


def likeness(decoded, original):
    """The correlation at the best delay, since some encoders add one."""
    spectrum = np.fft.rfft(decoded, 1 << 17) * np.fft.rfft(original, 1 << 17).conj()
    return np.fft.irfft(spectrum).max() / np.linalg.norm(decoded) / np.linalg.norm(original)


def code_of(data):
    with pytest.raises(RowError) as raised:
        duration_of(data)
        samples_of(data)
    return raised.value.args[0]


def test_a_wav_file_at_the_models_rate_is_read_exactly():
    original = beeps(5)
    assert np.array_equal(samples_of(wav(original)), (original * 32768).round() / 32768)
    assert len(samples_of(wav(original[:0]))) == 0


@pytest.mark.parametrize("extension", CODECS)
def test_every_format_in_stereo_at_another_rate(extension):
    # FFmpeg's own Vorbis encoder garbles a second channel that differs from the first.
    rate, right = RATES[extension], int(extension != "ogg")
    data = encoded([beeps(2, 0, rate), beeps(2, right, rate)], extension, rate)
    decoded = samples_of(data)
    assert likeness(decoded, beeps(2, 0) + beeps(2, right)) > 0.95
    assert (duration_of(data), len(decoded) / RATE) == pytest.approx((2, 2), abs=0.1)


def test_no_channel_is_lost():
    sound, silence = beeps(1), np.zeros(RATE)
    for channels in ([silence, sound], [sound, -sound], [silence, silence, sound, silence, silence, silence]):
        decoded = samples_of(encoded(channels, "wav"))
        assert likeness(decoded, sound) > 0.99 and decoded.std() > sound.std() / 4


def test_sound_files_that_look_odd_are_read():
    mp3, piped = encoded(beeps(2), "mp3"), bytearray(wav(beeps(2)))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    tagged, joined = mp3 + b"TAG" + bytes(125), mp3 + encoded([beeps(2, rate=44100)] * 2, "mp3", 44100)
    live, bare = encoded(beeps(2), "webm", live="1"), encoded(beeps(2), "mp3", write_xing="0")
    lengths = [len(samples_of(data)) / RATE for data in (bytes(piped), tagged, live, bare, joined)]
    assert lengths == pytest.approx([2, 2, 2, 2, 4], abs=0.25)
    assert duration_of(live) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("extension", CODECS)
def test_a_damaged_file_is_an_error_and_no_shorter_recording(extension):
    data = encoded([beeps(5) + noise(5, 0.01)] * 2, extension)
    half, quarter = len(data) // 2, len(data) // 4
    assert code_of(data[:half]) == "bad_audio"
    if extension != "wav":
        assert code_of(data[:half] + bytes(quarter) + data[half + quarter :]) == "bad_audio"


def test_what_is_no_recording():
    not_numbers = encoded(np.full(RATE, np.nan), "wav", codec="pcm_f32le")
    for data in (b"", b"hello", b"%PDF-1.7\n" * 99, wav(beeps(1))[:30], wav(beeps(1), rate=2), not_numbers):
        assert code_of(data) == "bad_audio"


@pytest.mark.slow
@pytest.mark.parametrize("extension", CODECS)
def test_changed_bytes_give_samples_or_a_row_error(extension):
    data, generator, outcomes = encoded([beeps(1)] * 2, extension), np.random.default_rng(0), set()
    for trial in range(150):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[generator.integers(0, 200 if trial % 2 else len(data), 6)] = generator.integers(0, 256, 6)
        try:
            duration_of(changed.tobytes())
            outcomes.add(bool(np.isfinite(samples_of(changed.tobytes())).all()))
        except RowError:
            outcomes.add("error")
    assert outcomes - {True} == {"error"}


def test_playlists_are_not_followed(tmp_path, monkeypatch):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(encoded(beeps(1), "mp3"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for target in ("other.mp3", f"{tmp_path}/other.mp3", f"http://127.0.0.1:{server.server_port}/other.mp3"):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            assert code_of(playlist.encode()) == "bad_audio"
            assert code_of(f"ffconcat version 1.0\nfile '{target}'\n".encode()) == "bad_audio"
        server.shutdown()
    assert not asked


def with_stated_samples(flac, count):
    """The last 36 of these bits are the number of samples in a FLAC file's header. 0 stands for unknown."""
    return flac[:21] + ((flac[21] & 0xF0) << 32 | count).to_bytes(5) + flac[26:]


def test_the_length_is_limited_whatever_the_header_says(monkeypatch):
    monkeypatch.setattr(audio, "MAX_HOURS", 2 / 3600)
    flac = encoded(beeps(3), "flac")
    for data in (flac, with_stated_samples(flac, 0)):
        with pytest.raises(RowError, match="audio_too_long"):
            duration_of(data)
    assert duration_of(understated := with_stated_samples(flac, RATE)) == 1
    assert code_of(understated) == "audio_too_long"


@pytest.mark.slow
def test_seven_hours_in_a_small_file_are_refused_under_a_cap_on_memory(tmp_path):
    flac = encoded(np.zeros(7 * 3600 * 1000, np.float32), "flac", 1000)
    for name, count in (("stated", 7 * 3600 * 1000), ("unknown", 0), ("understated", 1000)):
        (tmp_path / name).write_bytes(with_stated_samples(flac, count))
    script = """
import pathlib, resource, av, psutil
from rowmill.backends.model.audio import RowError, decode_audio, duration_of
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (200 << 20),) * 2)
for path in pathlib.Path().iterdir():
    try:
        duration_of(path.read_bytes()), sum(map(len, decode_audio(path.read_bytes(), 16000)))
    except RowError as error:
        print(error.args[0])
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["audio_too_long"] * 3, done.stderr
