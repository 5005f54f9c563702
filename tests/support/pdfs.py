"""PDFs for tests: scans, and files that cost PDFium far more than their size."""

import zlib

import pypdfium2
from PIL import Image, ImageDraw, ImageFont

_TEXT = b"BT /F 12 Tf 72 720 Td (word) Tj ET"
_FONT = b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"


def texts_of(path):
    """The text of each page by pypdfium2 itself, with plain line ends."""
    with pypdfium2.PdfDocument(path) as pdf:
        return [page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in pdf]


def write_scan(path, words, size=(425, 550)):
    """A PDF that Pillow writes, of one picture for each word."""
    pages = [Image.new("RGB", size, "white") for _ in words]
    for page, word in zip(pages, words, strict=True):
        font = ImageFont.load_default(size[0] // 8)
        ImageDraw.Draw(page).text((size[0] // 2, size[1] // 3), word, "black", font, "mm")
    pages[0].save(path, save_all=True, append_images=pages[1:])


def _stream(content, keys=b""):
    packed = zlib.compress(content, 1)
    return b"<< %s /Filter /FlateDecode /Length %d >>\nstream\n%s\nendstream" % (keys, len(packed), packed)


def raw_pdf(content=_TEXT, box=(612, 792), pages=1, resources=b"", objects=()):
    """A PDF whose pages are all alike. The `objects` are numbered from 5. PDFium finds them without an index."""
    page = b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 %d %d] /Contents 4 0 R /Resources << %s %s >> >>"
    bodies = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Count %d /Kids [%s] >>" % (pages, b"3 0 R " * pages),
        page % (*box, _FONT, resources),
        _stream(content),
        *objects,
    ]
    numbered = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(bodies, 1))
    return b"%PDF-1.4\n" + numbered + b"trailer\n<< /Root 1 0 R >>\n%%EOF\n"


def slow_to_read(pages=1):
    """Its page draws a form of 4 MB of operators without effect, a million times."""
    form = _stream(b"q Q " * 1_000_000, b"/Subtype /Form /BBox [0 0 9 9]")
    return raw_pdf(_TEXT + b" /X Do" * 1_000_000, pages=pages, resources=b"/XObject << /X 5 0 R >>", objects=[form])


def slow_to_draw(pages=1):
    """Its text is quick to read, and its pages are each shaded 2,000 times over."""
    colours = b"/Function << /FunctionType 2 /Domain [0 1] /N 1 /C0 [0] /C1 [1] >>"
    shading = b"/Shading << /S << /ShadingType 3 /ColorSpace /DeviceGray /Coords [0 0 0 9 9 900] %s >> >>" % colours
    return raw_pdf(_TEXT + b" /S sh" * 2_000, pages=pages, resources=shading)


def large_in_memory(objects):
    """Its page has this many rectangles, each of which takes PDFium some hundreds of bytes."""
    return raw_pdf(_TEXT + b" 0 0 1 1 re f" * objects)
