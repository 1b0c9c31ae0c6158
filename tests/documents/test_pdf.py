"""A PDF is read as its page shows it."""

import pytest

from tests.support.documents import DAMAGED, placed, read, write_pdf


def lines(*texts, x=60, top=760):
    return [(x, top - 13 * number, text) for number, text in enumerate(texts)]


def row(y, *texts):
    return [(60 + 110 * number, y, text) for number, text in enumerate(texts) if text]


LEFT = lines(
    "The landlord of the flat is Alder", "Quay, and the monthly rent for it", "is 740 euros, which are paid in"
)
RIGHT = lines("advance. The tenant pays a deposit", "of 2,100 euros before moving in.", x=320)
COLUMNS = (
    "The landlord of the flat is Alder Quay, and the monthly rent for it is 740 euros, which are paid in advance. "
)
PAGES = {
    "superscripts": (
        [(60, 760, "It is $640"), (110, 764, "2", 7), (114, 760, " for 10"), (149, 764, "6", 7), (153, 760, " cells.")],
        "It is $640 ² for 10⁶ cells.",
    ),
    "radicals and wraps": (
        lines("出租⽅为⻓⼭⻝品公", "司，租⾦⼈⺠币35", "00元。"),
        "出租方为长山食品公司，租金人民币3500元。",
    ),
    "hyphens": (
        lines(
            "An of\xadﬁce in Wolverhamp-",
            "ton with a well-known third-",
            "party lift of the COVID-",
            "19 ye\xad",
            "ars.",
        ),
        "An office in Wolverhampton with a well-known third-party lift of the COVID-19 years.",
    ),
    "a hyphen that the document also has within a line": (
        lines("The know-how is ours, and all know-", "how stays so."),
        "The know-how is ours, and all know-how stays so.",
    ),
    "columns": (
        sorted(LEFT + RIGHT, key=lambda own: -own[1]),
        COLUMNS + "The tenant pays a deposit of 2,100 euros before moving in.",
    ),
    "columns that are not level": (
        LEFT + [(x, y - 6.5, text) for x, y, text in RIGHT],
        COLUMNS + "The tenant pays a deposit of 2,100 euros before moving in.",
    ),
    "a table": (
        [
            *row(760, "Landlord", "City", "Rent"),
            *row(740, "Margaret", "Leeds", "950 euros"),
            *row(728, "Jones"),
            *row(708, "Ann Lee", "", "700 euros"),
            (60, 680, "The rent is due on the first of each month, and not later."),
        ],
        "Landlord: Margaret Jones\n\nCity: Leeds\n\nRent: 950 euros\n\nLandlord: Ann Lee\n\nRent: 700 euros\n\n"
        "The rent is due on the first of each month, and not later.",
    ),
    "names beside values": (row(760, "Tenant", "Ann Lee") + row(740, "Rent", "950"), "Tenant: Ann Lee\n\nRent: 950"),
    "a list": (
        [
            (60, 760, "1."),
            (90, 760, "The rent is 950 euros for each"),
            (90, 747, "month."),
            (60, 734, "2."),
            (90, 734, "No dogs."),
        ],
        "1. The rent is 950 euros for each month.\n2. No dogs.",
    ),
}


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pdf")
    paths = [write_pdf(folder / f"{name}.pdf", [placed(*texts)]) for name, (texts, _) in PAGES.items()]
    return dict(zip(PAGES, read(*paths), strict=True))


@pytest.mark.parametrize("name", PAGES)
def test_a_page_reads_as_it_looks(documents, name):
    assert (documents[name].text, documents[name].caveat) == (PAGES[name][1], "")


def test_a_sentence_runs_past_the_headers_and_page_numbers(tmp_path):
    bodies = ["Rent: 950", "The notice period is 100", "30 days. The landlord is Northgate", "Housing Trust."]
    pages = [
        placed((60, 810, "Quay Lease 2031"), (60, 700, body), (280, 30, f"Page {number} of 4"))
        for number, body in enumerate(bodies, 1)
    ]
    document = read(write_pdf(tmp_path / "a.pdf", pages))
    assert document.text.endswith("is 100 30 days. The landlord is Northgate Housing Trust.\n\nQuay Lease 2031")
    assert [document.place_of(document.text.index(word)) for word in ("950", "Trust", "Quay")] == [
        "page 1",
        "page 4",
        "header",
    ]


def test_forms_that_differ_only_in_their_numbers_lose_none(tmp_path):
    pages = [
        placed((60, 800, f"Rent: {rent}"), (60, 700, "Fee in euros"), (60, 600, str(fee)))
        for rent, fee in ((950, 20), (700, 35))
    ]
    text = read(write_pdf(tmp_path / "a.pdf", pages)).text
    assert all(value in text for value in ("950", "20", "700", "35"))


def test_text_that_is_turned_on_its_side_is_read_in_its_own_order(tmp_path):
    page = "BT /F 12 Tf 14 TL 0 1 -1 0 100 50 Tm (The rent of the flat is) Tj T* (950 euros in advance.) Tj ET"
    assert read(write_pdf(tmp_path / "a.pdf", [page])).text == "The rent of the flat is 950 euros in advance."


def test_the_pages_that_were_not_read_are_named(tmp_path):
    in_a_form = "q 1 0 0 1 50 50 cm /Scan Do Q " + placed((60, 20, "Scanned"))
    pages = [["The rent is 950 euros."], [], None, DAMAGED, in_a_form, placed((60, 700, "\ue001\ue002\ue003\ue004"))]
    document = read(write_pdf(tmp_path / "a.pdf", pages, stamp="Scanned, page 3"))
    assert document.text == "The rent is 950 euros."
    for part in (
        "scanned, and were not read: 3, 5.",
        "damaged, and were not read whole: 4.",
        "OCR, and were not read: 6.",
    ):
        assert part in document.caveat


def test_what_a_form_shows_follows_its_label(tmp_path):
    entries = [
        "<</Subtype/Widget/FT/Tx/T(Text1)/V(950 euros)/Rect[200 747 300 760]>>",
        "<</Subtype/Widget/FT/Tx/T(Text2)/TU(Floor area)/V(64 m2)/Rect[200 100 300 120]>>",
        "<</Subtype/Widget/FT/Tx/T(Text3)/TU(Notice)/Rect[200 200 300 220]>>",
        "<</Subtype/Widget/FT/Tx/F 2/T(Text4)/TU(Lowest rent)/V(700 euros)/Rect[200 400 300 420]>>",
        "<</Subtype/Widget/FT/Ch/Ff 131072/T(List)/TU(Term)/Opt[[(a)(a day)][(b)(a year)]]/V(b)/Rect[9 9 99 20]>>",
        "<</Subtype/Widget/FT/Btn/T(Box)/TU(Pets)/V/Off/AS/Off/Rect[200 300 210 310]>>",
        "<</Subtype/FreeText/Contents(none)/Rect[200 733 300 744]>>",
    ]
    document = read(write_pdf(tmp_path / "a.pdf", [["Rent:", "Deposit"]], annotations=entries))
    assert document.text.split("\n\n")[1:] == ["Rent: 950 euros", "Floor area: 64 m2", "Term: a year", "Deposit: none"]
