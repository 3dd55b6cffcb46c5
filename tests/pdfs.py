"""Tiny PDFs, written by hand so that they are the same everywhere and can be wrong in chosen ways."""

import io
import itertools
import textwrap
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

import pypdf
import pypdfium2
from PIL import Image

from jori.infra import storage
from jori.schemas.pdf import DocumentSettings
from jori.tasks.data.readers.records import Part
from jori.tasks.recipes.pdf.sources import find_documents

A4 = (595, 842)


class Text(NamedTuple):
    """One line, starting `x` points from the left, with its baseline `y` points from the top."""

    text: str
    x: float = 50
    y: float = 70
    size: float = 11
    state: str = ""  # operators that come before it, such as "3 Tr" for invisible text


class Writer:
    """Object 1 is the catalogue and object 2 the page tree."""

    def __init__(self) -> None:
        self.objects: list[bytes] = [b"", b""]
        self.pages: list[str] = []

    def add(self, body: str | bytes) -> str:
        self.objects.append(body.encode() if isinstance(body, str) else body)
        return f"{len(self.objects)} 0 R"

    def stream(self, content: str | bytes, entries: str = "") -> str:
        content = content.encode() if isinstance(content, str) else content
        return self.add(b"<</Length %d %s>>stream\n%s\nendstream" % (len(content), entries.encode(), content))

    def page(self, content: str, resources: str = "", size: tuple[float, float] = A4, entries: str = "") -> None:
        box = f"/MediaBox[0 0 {size[0]} {size[1]}]"
        body = f"/Contents {self.stream(content)}/Resources<<{resources}>>"
        self.pages.append(self.add(f"<</Type/Page/Parent 2 0 R{box}{body}{entries}>>"))

    def finish(self, catalogue: str = "") -> bytes:
        self.objects[0] = f"<</Type/Catalog/Pages 2 0 R{catalogue}>>".encode()
        self.objects[1] = f"<</Type/Pages/Count {len(self.pages)}/Kids[{' '.join(self.pages)}]>>".encode()
        file, offsets = bytearray(b"%PDF-1.7\n"), []
        for number, body in enumerate(self.objects, 1):
            offsets.append(f"{len(file):010} 00000 n \n")
            file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
        size = len(offsets) + 1
        table = f"xref\n0 {size}\n0000000000 65535 f \n{''.join(offsets)}"
        return bytes(file) + f"{table}trailer\n<</Size {size}/Root 1 0 R>>\nstartxref\n{len(file)}\n%%EOF\n".encode()


def _utf16(text: str) -> str:
    return text.encode("utf-16-be", "surrogatepass").hex()


def _width(character: str) -> int:
    return 500 if character.isascii() else 1000


def _glyph(character: str) -> str:
    """A stem and the bits of the code point, so that different texts differ in pixels without any real font."""
    width = _width(character)
    cell = width // 5
    bits = [f"{cell * (1 + n % 3)} {n // 3 * 100} {cell} 100 re" for n in range(21) if ord(character) >> n & 1]
    shape = "" if character == " " else f"0 0 {cell} 700 re {' '.join(bits)} f"
    return f"{width} 0 0 0 {width} 700 d1 {shape}"


class _Fonts:
    """Type 3 fonts that draw the given characters, 256 to a font."""

    def __init__(self, writer: Writer, text: str) -> None:
        characters = sorted(set(text))
        self.places = {character: divmod(n, 256) for n, character in enumerate(characters)}
        fonts = [self._font(writer, characters[n : n + 256]) for n in range(0, len(characters), 256)]
        self.resources = f"/Font<<{''.join(f'/F{n} {font}' for n, font in enumerate(fonts))}>>"

    @staticmethod
    def _font(writer: Writer, characters: list[str]) -> str:
        glyphs = "".join(f"/g{n} {writer.stream(_glyph(character))}" for n, character in enumerate(characters))
        names = "".join(f"/g{n}" for n in range(len(characters)))
        meanings = "".join(f"1 beginbfchar <{n:02x}> <{_utf16(c)}> endbfchar\n" for n, c in enumerate(characters))
        return writer.add(
            f"<</Type/Font/Subtype/Type3/FontBBox[0 0 1000 700]/FontMatrix[.001 0 0 .001 0 0]/CharProcs<<{glyphs}>>"
            f"/Encoding<</Differences[0{names}]>>/FirstChar 0/LastChar {len(characters) - 1}"
            f"/Widths[{' '.join(str(_width(c)) for c in characters)}]/ToUnicode {writer.stream(meanings)}>>"
        )

    def show(self, line: Text, height: float) -> str:
        runs = itertools.groupby((self.places[character] for character in line.text), key=lambda place: place[0])
        shown = "".join(f"/F{font} {line.size} Tf<{bytes(code for _, code in run).hex()}>Tj" for font, run in runs)
        return f"q BT {line.state} {line.x} {height - line.y} Td {shown} ET Q\n"


def lines(text: str, x: float = 50, y: float = 70, size: float = 11, width: float = 495) -> list[Text]:
    """Text set from (x, y) downwards, and wrapped after spaces."""
    columns = int(width / size * (2 if text.isascii() else 1))
    paragraphs = (" \n".join(textwrap.wrap(line, columns, break_on_hyphens=False)) for line in text.split("\n"))
    wrapped = "\n".join(paragraphs).split("\n")
    return [Text(line, x, y + 1.4 * size * n, size) for n, line in enumerate(wrapped) if line]


def make_pdf(
    pages: Sequence[str | Sequence[Text]],
    size: tuple[float, float] = A4,
    drawing: str = "",
    entries: str = "",
    picture: bytes | None = None,
    picture_box: tuple[float, float, float, float] | None = None,
) -> bytes:
    """Each page shows its text; A4 holds 48 lines. Under it go the operators of `drawing`, and a JPEG `picture`, which
    fills the page or else `picture_box` (left, bottom, width, height). `entries` joins each page's dictionary."""
    writer = Writer()
    placed = [lines(page) if isinstance(page, str) else page for page in pages]
    fonts = _Fonts(writer, "".join(line.text for page in placed for line in page))
    resources = fonts.resources
    if picture:
        width, height = Image.open(io.BytesIO(picture)).size
        kind = f"/Subtype/Image/Width {width}/Height {height}/ColorSpace/DeviceRGB/BitsPerComponent 8/Filter/DCTDecode"
        resources += f"/XObject<</Picture {writer.stream(picture, kind)}>>"
        drawing += " q {2} 0 0 {3} {0} {1} cm/Picture Do Q".format(*picture_box or (0, 0, *size))
    for page in placed:
        writer.page(f"q {drawing} Q\n" + "".join(fonts.show(line, size[1]) for line in page), resources, size, entries)
    return writer.finish()


def page_image(text: str, format: str = "PNG", longest_side: int = 842) -> bytes:
    """The first page of `make_pdf([text])` as an image file."""
    with pypdfium2.PdfDocument(make_pdf([text])) as document:
        return encoded(document[0].render(scale=longest_side / A4[1]).to_pil(), format)


def encrypted_pdf(pages: Sequence[str], user_password: str) -> bytes:
    """With an empty user password, only the owner's is set, and anyone may open the file."""
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(make_pdf(pages)))
    writer.encrypt(user_password, "owner", permissions_flag=pypdf.constants.UserAccessPermissions(0))
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


def form_pdf(value: str, appearance: Literal["drawn", "empty", "none"] = "drawn") -> bytes:
    """An empty page with one filled text field, in the upper left quarter."""
    writer = Writer()
    fonts = _Fonts(writer, value)
    content = fonts.show(Text(value, 2, 22, 18), 30) if appearance == "drawn" else "/Tx BMC EMC"
    drawn = writer.stream(content, f"/Subtype/Form/BBox[0 0 200 30]/Resources<<{fonts.resources}>>")
    field = writer.add(
        f"<</Type/Annot/Subtype/Widget/FT/Tx/T(city)/V<feff{_utf16(value)}>/Rect[50 700 250 730]/F 4"
        f"/DA(/Helv 18 Tf 0 g){f'/AP<</N {drawn}>>' if appearance != 'none' else ''}>>"
    )
    writer.page("", entries=f"/Annots[{field}]")
    helvetica = writer.add("<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>")
    return writer.finish(f"/AcroForm<</Fields[{field}]/DR<</Font<</Helv {helvetica}>>>>>>")


def unembedded_pdf(text: str) -> bytes:
    """One line in a Korean font that the file names but does not hold."""
    writer = Writer()
    name = "/BaseFont/HYSMyeongJo-Medium"
    glyphs = (
        f"<</Type/Font/Subtype/CIDFontType0{name}/CIDSystemInfo<</Registry(Adobe)/Ordering(Korea1)/Supplement 1>>"
        "/FontDescriptor<</Type/FontDescriptor/FontName/HYSMyeongJo-Medium/Flags 6/StemV 80>>>>"
    )
    font = writer.add(f"<</Type/Font/Subtype/Type0{name}/Encoding/UniKS-UCS2-H/DescendantFonts[{glyphs}]>>")
    writer.page(f"BT/F 14 Tf 50 770 Td<{_utf16(text)}>Tj ET", f"/Font<</F {font}>>")
    return writer.finish()


def crashing_pdf() -> bytes:
    """It opens, but its one page needs more memory than the renderer may have, and PDFium aborts. Takes seconds."""
    writer = Writer()
    spaces = writer.stream(zlib.compress(b" " * (4 << 20)), "/Filter/FlateDecode")
    writer.page("", entries=f"/Contents[{f'{spaces} ' * 1000}]")
    return writer.finish()


def hanging_pdf() -> bytes:
    """It opens, but its one page takes minutes to draw. Set a short render.timeout."""
    writer = Writer()
    fade = "/ShadingType 3/ColorSpace/DeviceGray/Coords[0 0 0 9 9 2000]/Function<</FunctionType 2/Domain[0 1]/N 1>>"
    writer.page("/Fade sh " * 20_000, f"/Shading<</Fade<<{fade}>>>>")
    return writer.finish()


def encoded(image: Image.Image, format: str = "JPEG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def stored(folder: object, content: bytes, name: str = "a.pdf") -> Part:
    """The document that a file with this content makes."""
    storage.write(f"{folder}/{name}", content)
    return find_documents(f"{folder}/{name}", f"{folder}/out", DocumentSettings()).parts[0]
