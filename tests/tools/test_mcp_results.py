"""Decoding of the blobs in MCP results."""

from base64 import b64encode

import pytest
from mcp_types import BlobResourceContents

from outlast.tools.mcp_client.results import convert_resources


def read_blob(data, mime_type):
    blob = b64encode(data).decode()
    resource = BlobResourceContents(uri="file:///a", blob=blob, mime_type=mime_type)
    return convert_resources([resource]).text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mime_type", ["text/csv", "application/octet-stream", None])
def test_byte_order_mark_selects_the_encoding(encoding, mime_type):
    assert read_blob("\ufeffa,é".encode(encoding), mime_type) == "a,é"


def test_binary_data_that_starts_with_a_byte_order_mark_is_not_decoded():
    assert read_blob(b"\xff\xfe\0\0\1\2", "audio/mpeg") == "[binary data: file:///a]"


def test_a_pdf_becomes_a_file_with_the_name_in_its_uri():
    blob = b64encode(b"%PDF-1.7").decode()
    resource = BlobResourceContents(uri="file:///a/Q3%20plan.pdf", blob=blob)
    [file] = convert_resources([resource]).images
    assert (file.media_type, file.name) == ("application/pdf", "Q3 plan.pdf")
