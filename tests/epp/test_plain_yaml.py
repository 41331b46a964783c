"""Plain files are read by a quicker way than the rest, which must not show."""

import pytest

from epp.common.errors import ConfigError
from epp.config.documents import read_documents
from epp.config.plain_yaml import plain_data

PLAIN = [
    b"a: 1.10\nb: [yes, 0x10, 2027-01-01, =, '', 'null', \"~\"]\n'<<': {c: {}}\n",
    b'\xef\xbb\xbf{"a": [{"b": "\\u00e9"}, []]}\r\n',
    b"---\na: |\n  text\nb: >-\n  null\n...\n",
    b"text",
]
OTHERS = [
    b"",
    b"a:\nb: [~, null]",
    b"a: &x {b: c}\nd: {<<: *x}",
    b"<<: {a: b}",
    b"a: *x",
    b"a: !!binary YQ==",
    b"a: b\na: c",
    b"[a]: b",
    b"a: b\n---\nc: d",
    b"a: [",
    b"a: \xff",
    b"[" * 40 + b"]" * 40,
]


def read(content):
    try:
        return [document.data for document in read_documents(content, "file")]
    except ConfigError as cause:
        return str(cause)


@pytest.mark.parametrize("content", PLAIN)
def test_a_plain_file_reads_as_it_does_beside_a_second_document(content):
    assert [plain_data(content), "more"] == read(content + b"\n--- more")


@pytest.mark.parametrize("content", OTHERS)
def test_anything_else_is_left_to_the_full_loader(content):
    assert plain_data(content) is None
