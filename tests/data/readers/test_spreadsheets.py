"""A spreadsheet gives the rows of the CSV that it saves, or a message that names the cell."""

import tracemalloc
import zipfile
from datetime import date

import openpyxl
import pytest
import xlwt

from common.messages import Stop

SHOWN = [
    (0.5, "0%", "50%"),
    (0.125, "0.0%", "12.5%"),
    (7, "000", "007"),
    (12.5, '"$"#,##0.00', "$12.50"),
    (-1234.565, "$#,##0.00", "-$1,234.57"),
    (0.00001, "General", "0.00001"),
    (0.1 + 0.2, "General", "0.3"),
    (42, "General", "42"),
    (True, "General", "TRUE"),
    (date(2024, 1, 5), "yyyy-mm-dd", "2024-01-05"),
]
HEADER = ["prompt", "chosen", "rejected", "margin", "note"]


def save(path, rows):
    """A cell is a value, or a value and its format."""
    cells = [
        (r, c, *(cell if isinstance(cell, tuple) else (cell, "General")))
        for r, row in enumerate([HEADER, *rows])
        for c, cell in enumerate(row)
    ]
    if path.suffix == ".xls":
        sheet = (book := xlwt.Workbook()).add_sheet("rows")
        for r, c, value, shown in cells:
            if value == "#DIV/0!":
                sheet.row(r).set_cell_error(c, value)
            else:
                sheet.write(r, c, value, xlwt.easyxf(num_format_str=shown))
    else:
        sheet = (book := openpyxl.Workbook()).active
        for r, c, value, shown in cells:
            sheet.cell(r + 1, c + 1, value).number_format = shown
    book.save(path)
    return path


def save_ods(path, rows):
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    filler = '<table:table-cell table:number-columns-repeated="16000"/>'
    header = [f"<table:table-cell><text:p>{name}</text:p></table:table-cell>" for name in HEADER]
    body = "".join(f"<table:table-row>{''.join(row)}{filler}</table:table-row>" for row in (header, *rows))
    body += f'<table:table-row table:number-rows-repeated="1000000">{filler}</table:table-row>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("content.xml", f'<office:x {spaces} xmlns:c="c"><table:table>{body}</table:table></office:x>')
    return path


def chosen(load, data):
    return [load.chat.decode(group.responses[0]) for group in data.train.groups(range(len(data.train)))]


@pytest.mark.parametrize("suffix", ["xlsx", "xls"])
def test_cells_are_as_they_are_shown(load, tmp_path, suffix):
    path = save(tmp_path / f"rows.{suffix}", [["q", (value, shown), "no"] for value, shown, _ in SHOWN])
    assert chosen(load, load(path)) == [text for *_, text in SHOWN]


@pytest.mark.parametrize(
    ("suffix", "cell", "cause"),
    [
        ("xlsx", "#DIV/0!", "the error #DIV/0!"),
        ("xls", "#DIV/0!", "the error #DIV/0!"),
        ("xlsx", "=1/2", "a formula with no value"),
        ("xlsx", (0.5, "# ?/?"), "0.5 in the format"),
        ("xls", (date(2024, 1, 5), "d-mmm"), "in the format d-mmm"),
    ],
)
def test_a_cell_that_is_unclear_is_named_unless_nothing_reads_it(load, tmp_path, suffix, cell, cause):
    with pytest.raises(Stop, match=f"row 3: the cell D3 holds .*{cause}"):
        load(save(tmp_path / f"rows.{suffix}", [["q", "a", "b", 1], ["r", "a", "b", cell]]))
    unread = save(tmp_path / f"unread.{suffix}", [["q", "a", "b", 1, cell]])
    assert len(load(unread).train) == 1
    with pytest.raises(Stop, match="the cell E2"):  # a reward may read any column
        load(unread, responses=0)


def test_an_ods_file_has_what_it_shows(load, tmp_path):
    def cell(text, attributes=""):
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    rows = [[cell("q"), cell("50%", 'office:value="0.5"'), cell("no")]]
    rows.append([cell("q"), cell('a<text:s text:c="2"/><text:span>b</text:span></text:p><text:p>c'), cell("no")])
    assert chosen(load, load(save_ods(tmp_path / "rows.ods", rows))) == ["50%", "a  b\nc"]
    with pytest.raises(Stop, match="row 2: the cell D2 holds the error #DIV/0!"):
        load(save_ods(tmp_path / "bad.ods", [[*rows[0], cell("#DIV/0!", 'c:value-type="error"')]]))


def test_a_stray_space_far_away_costs_nothing(load, tmp_path):
    book = openpyxl.load_workbook(save(tmp_path / "rows.xlsx", [[f"q{n}", "a", "b"] for n in range(3)]))
    book.active["Z100000"] = " "
    book.save(tmp_path / "rows.xlsx")
    tracemalloc.start()
    rows = len(load(tmp_path / "rows.xlsx").train)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 3 and peak < 10_000_000


def test_a_csv_may_have_decimal_commas_and_json_that_is_text(load):
    data = load('prompt;chosen;rejected;margin\nq;"[{""value"": 3}]";"[{""from"": 1, ""to"": 2}]";1,5\n', "rows.csv")
    assert chosen(load, data) == ['[{"value": 3}]'] and data.train.margins([0]) == [1.5]
    with pytest.raises(Stop, match="line 2: .*1,500, which could mean 1.500 or 1500"):
        load("prompt;chosen;rejected;margin\nq;a;b;1,500\n", "rows.csv")


def workbook(path, sheets, hidden=(), merge=None):
    """`merge` is the first and last row of a cell in the first column."""
    if path.suffix == ".xls":
        book = xlwt.Workbook()
        for name, rows in sheets.items():
            sheet = book.add_sheet(name, cell_overwrite_ok=True)
            sheet.visibility = int(name in hidden)
            for r, c, value in ((r, c, value) for r, row in enumerate(rows) for c, value in enumerate(row) if value):
                sheet.write(r, c, value)
            if merge:
                sheet.merge(merge[0] - 1, merge[1] - 1, 0, 0)
    else:
        (book := openpyxl.Workbook()).remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
            if merge:
                sheet.merge_cells(f"A{merge[0]}:A{merge[1]}")
    book.save(path)
    return path


def prompts(rows):
    return [rows.prompt(row) for row in range(len(rows))]


def sheet_of(prompt):
    return [HEADER[:3], [prompt, "a", "b"]]


@pytest.mark.parametrize("kind", ["xlsx", "xls"])
def test_a_merged_cell_is_in_every_row_that_it_spans(load, tmp_path, kind):
    rows = [["context", "question"], ["one", "p"], ["two", "q"], [None, "r"], [None, "s"], [None, "t"]]
    data = load(workbook(tmp_path / f"book.{kind}", {"rows": rows}, merge=(3, 5)), responses=0)
    assert prompts(data.train) == ["p\n\none", "q\n\ntwo", "r\n\ntwo", "s\n\ntwo", "t"]


@pytest.mark.parametrize("kind", ["xlsx", "xls"])
def test_the_sheet_with_the_data_is_read_or_asked_for(load, tmp_path, kind):
    def book(*names, hidden=()):
        return workbook(tmp_path / f"book.{kind}", {name: sheet_of(name) for name in names}, hidden)

    assert prompts(load(book("draft", "final", hidden=["draft"])).train) == ["final"]
    assert prompts(load(book("Test", "Sheet 2")).train) == ["Sheet 2"]
    both = load(path := book("test", "notes", "train"), eval_data=str(path))
    assert (prompts(both.train), prompts(both.eval)) == (["train"], ["test"])
    for names in (["How to fill this in", "Rows"], ["validation"]):
        with pytest.raises(Stop, match=f"clearly the data .* as in '.*book.{kind}@{names[0]}'"):
            load(path := book(*names))
        assert prompts(load(path.with_name(f"{path.name}@{names[-1].lower()}")).train) == names[-1:]
    with pytest.raises(Stop, match="has no sheet 'other'"):
        load(path.with_name(f"{path.name}@other"))


def test_an_xls_that_holds_a_zip_is_an_xls(load, tmp_path):
    with zipfile.ZipFile(path := workbook(tmp_path / "book.xls", {"rows": sheet_of("q")}), "a") as theme:
        theme.writestr("theme/theme1.xml", "<theme/>")
    assert zipfile.is_zipfile(path) and prompts(load(path).train) == ["q"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt\nRed, green; or blue|grey?\n", ["Red, green; or blue|grey?"]),
        ('prompt\n"Two\nlines, quoted"\nplain\n', ["Two\nlines, quoted", "plain"]),
        ('prompt\n"Hi," she said\n', ['"Hi," she said']),
    ],
)
def test_a_table_of_one_column(load, text, expected):
    assert prompts(load(text, "rows.tsv", responses=0).train) == expected


@pytest.mark.parametrize("rule", ["|---|---|", "| :-- | --: |", "- | -"])
def test_a_markdown_table_is_refused(load, rule):
    with pytest.raises(Stop, match="line 2: this is a Markdown table"):
        load(f"| prompt | answer |\n{rule}\n| q | 1 |\n", "rows.md", responses=0)
