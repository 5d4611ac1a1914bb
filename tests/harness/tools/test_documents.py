import json

import pytest
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject
from support.toolkit import call, write

from harness.errors import ToolError

pytestmark = pytest.mark.anyio


async def test_a_notebook_is_shown_as_cells_and_a_broken_one_as_it_is(workspace, root):
    picture = {"data": {"image/png": "A" * 9000, "text/plain": ["<Figure>"]}}
    outputs = [{"text": ["1\n", "2\n"]}, picture, {"ename": "KeyError", "evalue": "'x'"}]
    cells = [
        {"cell_type": "markdown", "source": "# Title"},
        {"cell_type": "code", "source": ["print(1)\n", "print(2)"], "outputs": outputs},
    ]
    write(root, {"a.IPYNB": "\ufeff" + json.dumps({"cells": cells}), "b.ipynb": "<<<<<<< ours"})
    lines = [
        line.partition("\t")[2] for line in (await call(workspace, "read_file", path="a.IPYNB")).split("\n")
    ]
    assert lines[1:] == [
        *("[Cell 1: markdown]", "# Title", "[Cell 2: code]", "print(1)", "print(2)", "[Output]", "1", "2"),
        *("[Output]", "<Figure>", "[Not shown: image/png]", "[Output]", "KeyError: 'x'"),
    ]
    assert await call(workspace, "read_file", path="b.ipynb") == "1\t<<<<<<< ours"


async def test_a_pdf_is_shown_as_text_by_pages(workspace, root):
    writer, content = PdfWriter(), DecodedStreamObject()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    content.set_data(b"BT /F1 12 Tf 10 50 Td (Total due: 42) Tj ET")
    page = writer.add_blank_page(200, 100)
    page["/Resources"][NameObject("/Font")] = DictionaryObject({NameObject("/F1"): font})
    page.replace_contents(content)
    writer.add_blank_page()
    writer.write(root / "bill.pdf")
    assert await call(workspace, "read_file", path="bill.pdf") == (
        "1\t[Page 1 of 2]\n2\tTotal due: 42\n3\t[Page 2 of 2]\n4\t[No text. It may be a scan.]"
    )
    write(root, {"cut.pdf": (root / "bill.pdf").read_bytes()[:100]})
    with pytest.raises(ToolError, match="cannot be read as a PDF"):
        await call(workspace, "read_file", path="cut.pdf")


async def test_replaced_bytes_are_pointed_out(workspace, root):
    write(root, {"old.txt": "a\ncafé\n".encode("cp1252"), "new.txt": "\ufffd"})
    assert (await call(workspace, "read_file", path="old.txt")).endswith("first in line 2.]")
    assert await call(workspace, "read_file", path="new.txt") == "1\t\ufffd"


@pytest.mark.parametrize("path", ["src/Parser.ts", "src/parser.js", "scrc/parsr.ts"])
async def test_a_missing_file_gets_the_near_name(workspace, root, path):
    write(root, {"src/parser.ts": ""})
    with pytest.raises(ToolError, match=r"Did you mean src/parser\.ts\?"):
        await call(workspace, "read_file", path=path)
    with pytest.raises(ToolError, match=r"No such file or directory\. To see which files"):
        await call(workspace, "read_file", path="src/unrelated.md")
