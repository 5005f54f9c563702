"""The text of each page of a PDF file, as pypdfium2 extracts it."""

import threading

from rowmill.schemas.errors import RowError, describe

# PDFium may be entered by one thread at a time.
_LOCK = threading.Lock()


def page_texts(data: bytes) -> list[str]:
    """Raises RowError for a file that is encrypted or damaged."""
    import pypdfium2

    with _LOCK:
        try:
            with pypdfium2.PdfDocument(data) as document:
                return [page.get_textpage().get_text_bounded().replace("\r\n", "\n") for page in document]
        except pypdfium2.PdfiumError as error:
            raise RowError("bad_row", f"the PDF cannot be read: {describe(error)}. Mend or decrypt it.") from None
