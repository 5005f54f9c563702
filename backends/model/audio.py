"""Decodes a recording to mono samples with PyAV, within limits of size and length."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain, groupby
from typing import Any

import numpy as np

from rowmill.schemas.errors import JobError, RowError

MAX_BYTES, MAX_HOURS = 1 << 30, 6
# In Hz. Resampling from a lower rate would turn one small frame into gigabytes.
_MIN_RATE = 1000
# FFmpeg goes by a file's content, and some of its formats are lists of other files or addresses. So it gets only these
# formats, and no protocol to open anything with.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,mov,ogg,matroska", "protocol_whitelist": "none"}
# Encoders pad, and a tag or a cut at either end costs a frame. A file that lacks more than this is damaged.
_MAX_MISSING_SECONDS = 0.5
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
# A WAV file that was written to a pipe states about 2 or 4 GiB, for "unknown".
_UNKNOWN_WAV_SIZE = 0x7FFF0000
_OGG_PAGE, _OGG_HEADER_BYTES = b"OggS\0", 27
_BLOCK_SAMPLES = 1 << 16


def require_audio_extra(key: str, module: str) -> None:
    if find_spec(module) is None:
        raise JobError(f"{key}: it needs {module}. Install rowmill with its `audio` extra, or: pip install {module}")


def duration_of(data: bytes) -> float:
    """A recording's length in seconds, without decoding it. Raises RowError if it is no audio, or too long."""
    with _opened(data) as (container, stream):
        _check_length(seconds := _stated_seconds(container, stream, len(data)))
        if not seconds:
            for packet in container.demux(stream):
                _check_length(seconds := seconds + float((packet.duration or 0) * stream.time_base))
        return seconds


def decode_audio(data: bytes, rate: int) -> Iterator[np.ndarray]:
    """A recording as blocks of mono float32 samples at `rate`. Raises RowError if it is damaged or too long."""
    import av

    with _opened(data) as (container, stream):
        # Files that were joined may change their rate or channels on the way.
        for (*_, channels), frames in groupby(_frames(container, stream, len(data)), _shape_of):
            resampler = av.AudioResampler("fltp", "mono" if channels == 1 else "stereo", rate, _BLOCK_SAMPLES)
            for frame in chain(frames, [None]):
                yield from (_mono(block.to_ndarray()) for block in resampler.resample(frame))


@contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, Any]]:
    """The container and its main audio stream. FFmpeg's errors become a RowError."""
    import av

    if len(data) > MAX_BYTES:
        raise RowError("audio_too_large", f"it has more than {MAX_BYTES >> 20} MiB.")
    try:
        container = av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise RowError("bad_audio", "it is damaged, or none of WAV, FLAC, MP3, M4A, Ogg and WebM.") from None
    with container:
        if (stream := container.streams.best("audio")) is None or stream.codec_context is None:
            raise RowError("bad_audio", "it has no sound in a known codec.")
        _check_wav_size(data, stream)
        _check_ogg_end(data)
        try:
            yield container, stream
        except (av.FFmpegError, OSError, ValueError) as error:
            raise RowError("bad_audio", f"it cannot be decoded: {getattr(error, 'strerror', None) or error}.") from None


def _frames(container: Any, stream: Any, size: int) -> Iterator[Any]:
    """The decoded frames. FFmpeg skips what is damaged, so at the end their length is compared with the file's own."""
    import av

    seconds, bad_bytes = 0.0, 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames = []
            bad_bytes += 0 if bytes(packet).startswith(_TAGS) else packet.size
        for frame in frames:
            if frame.sample_rate < _MIN_RATE:
                raise RowError("bad_audio", f"its rate is {frame.sample_rate} Hz, too low to hold speech.")
            _check_length(seconds := seconds + frame.samples / frame.sample_rate)
            # Timestamps may jump or be missing, and the resampler needs none.
            frame.pts = None
            yield frame
    missing = max(_stated_seconds(container, stream, size) - seconds, seconds * bad_bytes / max(1, size - bad_bytes))
    if missing > _MAX_MISSING_SECONDS or (bad_bytes and not seconds):
        raise RowError("bad_audio", f"it is damaged or cut short: only {seconds:.1f} s of it can be decoded.")


def _stated_seconds(container: Any, stream: Any, size: int) -> float:
    """The length that the header of a file of `size` bytes gives, or 0."""
    if stream.duration:
        seconds = max(0.0, float(stream.duration * stream.time_base))
        # FFmpeg may estimate an MP3 file's length from its size. So only a length that exceeds the file is a header's.
        may_be_estimate = container.format.name == "mp3" and seconds * (stream.bit_rate or 0) / 8 <= 1.01 * size
        return 0.0 if may_be_estimate else seconds
    return max(0.0, (container.duration or 0) / 1e6) if len(container.streams) == 1 else 0.0


def _check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise RowError("audio_too_long", f"it is longer than {MAX_HOURS} hours. Split it.")


def _check_wav_size(data: bytes, stream: Any) -> None:
    """Refuse a WAV file that is shorter than its header says. FFmpeg would take it for a shorter recording."""
    stated = int.from_bytes(data[4:8], "little") if data.startswith(b"RIFF") else 0
    missing_bits = 8 * (stated - len(data))
    if stated < _UNKNOWN_WAV_SIZE and missing_bits > _MAX_MISSING_SECONDS * (stream.bit_rate or 0):
        raise RowError("bad_audio", f"it is cut short: it has {len(data):,} of its {stated + 8:,} bytes.")


def _check_ogg_end(data: bytes) -> None:
    """Refuse an Ogg file that ends within a page. It states no length, and would pass for a shorter recording."""
    if data.startswith(_OGG_PAGE):
        page = data[data.rfind(_OGG_PAGE) :]
        # The header's last byte counts the bytes after it, which add up to the size of the page's content.
        start = _OGG_HEADER_BYTES + sum(page[_OGG_HEADER_BYTES - 1 : _OGG_HEADER_BYTES])
        if len(page) < start + sum(page[_OGG_HEADER_BYTES:start]):
            raise RowError("bad_audio", "it is cut short: its last Ogg page is incomplete.")


def _shape_of(frame: Any) -> tuple[str, int, str, int]:
    return frame.format.name, frame.sample_rate, frame.layout.name, frame.layout.nb_channels


def _mono(channels: np.ndarray) -> np.ndarray:
    """The mean of one or two channels. Where one is the other's inverse, that would be silence, so the first counts."""
    if not (np.abs(channels) < 1e12).all():
        raise RowError("bad_audio", "it is damaged: some samples are no finite numbers.")
    mean = channels.mean(0)
    return channels[0] if np.square(mean).sum() < np.square(channels[0]).sum() / 100 else mean
