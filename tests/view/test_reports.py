"""The route for reports, as `jori serve` runs it."""

import uuid

import httpx

from jori.infra import storage
from jori.infra.web_server import listen, report_link, url_of
from jori.view.reports import serving_reports


def test_a_report_needs_the_password_and_its_runs_id_and_nothing_else_is_served(folder):
    run, report = uuid.uuid4(), "versions/v1/report.html"
    for name in (report, f"part/{report}", "manifest.json", f".hidden/{report}"):
        storage.write(f"{folder}/out/{name}", name.encode())
    with listen("127.0.0.1", 0) as listener, serving_reports(listener, {run: f"{folder}/out"}.get, "me:secret"):
        server = url_of(listener)
        with httpx.Client(auth=("me", "secret")) as client:
            for name in (report, f"part/{report}"):
                page = client.get(report_link(server, run, name))
                assert page.text == name and "default-src 'none'" in page.headers["Content-Security-Policy"]
            for name in ("manifest.json", f".hidden/{report}", f"%2E%2E/out/{report}"):
                assert client.get(report_link(server, run, name)).status_code == 404
            assert client.get(report_link(server, uuid.uuid4(), report)).status_code == 404
            assert client.get(f"{server}/records").status_code == 404
            assert client.get(report_link(server, run, report), auth=("me", "wrong")).status_code == 401
