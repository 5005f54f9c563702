import numpy as np
import pytest
from PIL import Image

from rowmill.backends.model.images import decode_image
from rowmill.schemas.errors import RowError
from tests.support.encoders import file_of, picture


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(picture().rotate(90, expand=True), exif=exif)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (file_of(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (file_of(Image.fromarray(np.full((4, 4), 90 * 257, np.uint16))), (90, 90, 90)),
        (file_of(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", quality=100), (255, 0, 0)),
        (file_of(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (file_of(Image.new("RGBA", (4, 4), (0, 0, 255, 128))), (127, 127, 255)),
        (file_of(Image.new("P", (4, 4), 0), "GIF", transparency=0), (255, 255, 255)),
        (turned(), picture()),
    ],
    ids=["grey", "16 bits", "CMYK", "clear", "half clear", "palette", "EXIF"],
)
def test_images_are_decoded_as_a_viewer_shows_them(data, expected):
    assert np.abs(np.array(decode_image(data), int) - np.array(expected, int)).max() <= 1


@pytest.mark.parametrize("size", [(12_000, 12_000), (20_000, 20_000), (1, 5000)])
def test_an_enormous_image_is_refused_before_it_is_decoded(size):
    with pytest.raises(RowError, match="image_too_large"):
        decode_image(b"P4\n%d %d\n" % size)
