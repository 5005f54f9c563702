"""Decodes an image as a viewer would show it."""

import io
import warnings

from PIL import Image, ImageOps

from rowmill.schemas.errors import RowError, describe

MAX_PIXELS = 100_000_000
# Resizing the shorter side of a thin strip would make it enormous.
_MAX_ELONGATED = 200
# Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def decode_image(data: bytes) -> Image.Image:
    """The image upright and in RGB, with white behind transparency. Raises RowError if it is bad or too large."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # We check it below.
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS or max(image.size) > _MAX_ELONGATED * min(image.size):
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Sixteen bits, which a plain conversion would clip to white.
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        limits = f"{MAX_PIXELS:,} pixels, or one side {_MAX_ELONGATED} times the other"
        raise RowError("image_too_large", f"it has more than {limits}.") from None
    except Image.UnidentifiedImageError:
        raise RowError("bad_image", f"it is none of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # A damaged file can raise almost anything.
        raise RowError("bad_image", f"it cannot be decoded: {describe(error)}.") from None
