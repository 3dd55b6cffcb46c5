"""Web archives, written without the library that reads them."""

import gzip

from jori.infra.zstandard import zstd

SITE = "https://blog.example.org"


def record(kind, url, block, content_type="application/http; msgtype=response", **headers):
    fields = {"WARC-Type": kind, "WARC-Target-URI": url, "Content-Type": content_type, "Content-Length": len(block)}
    fields |= {"WARC-Record-ID": "<urn:uuid:0>", "WARC-Date": "2024-05-18T01:58:10Z"}
    return f"WARC/1.1\r\n{_lines(fields | headers)}\r\n".encode() + block + b"\r\n\r\n"


def _lines(headers):
    return "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())


def response(url, body, content_type="text/html", status=200, warc=None, **headers):
    head = f"HTTP/1.1 {status} OK\r\n{_lines({'Content-Type': content_type} | headers)}\r\n"
    return record("response", url, head.encode() + body, **warc or {})


def request(url):
    return record("request", url, b"GET / HTTP/1.1\r\n\r\n", "application/http; msgtype=request")


def page(text, *images, encoding="utf-8"):
    paragraphs = "".join(f"<p>{paragraph}</p>" for paragraph in text.split("\n\n"))
    pictures = "".join(f'<p><img src="{image}"></p>' for image in images)
    return f"<html><body><article>{paragraphs}{pictures}</article></body></html>".encode(encoding)


def gzipped(content):
    return gzip.compress(content, 1, mtime=0)


def _with_dictionary(records):
    dictionary = zstd.train_dict([bytes([n]) + one[:600] for n in range(20) for one in records[:20]], 2000)
    packed = zstd.compress(dictionary.dict_content)
    frames = [zstd.compress(one, zstd_dict=dictionary) for one in records]
    return b"".join([b"\x5d\x2a\x4d\x18", len(packed).to_bytes(4, "little"), packed, *frames])


def _in_blocks(records):
    whole = b"".join(records)
    return b"".join(gzipped(whole[start : start + 3000]) for start in range(0, len(whole), 3000))


def _in_halves(records):
    """The standard for zstd lets a record take several frames."""
    halves = [half for one in records[1:] for half in (one[:-20], one[-20:])]
    return b"".join(map(zstd.compress, [*records[:1], *halves]))


# By a file name with the right ending.
LAYOUTS = {
    "plain.warc": b"".join,
    "records.warc.gz": lambda records: b"".join(map(gzipped, records)),
    "whole.warc.gz": lambda records: gzipped(b"".join(records)),
    "blocks.warc.gz": _in_blocks,
    "joined.warc.gz": lambda records: gzipped(records[0]) + gzipped(b"".join(records[1:])),
    "inflated.warc.gz": b"".join,
    "records.warc.zst": lambda records: b"".join(map(zstd.compress, records)),
    "halves.warc.zst": _in_halves,
    "whole.warc.zst": lambda records: zstd.compress(b"".join(records)),
    "dictionary.warc.zst": _with_dictionary,
}


def write_warc(folder, records, name="records.warc.gz"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(LAYOUTS[name](records))
    return folder / name
