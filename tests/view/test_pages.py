"""What the pages of `jori view` hold, as far as that needs no screen."""

import httpx

from tests.helpers import EXAMPLE, curate
from tests.viewing import command


def test_the_command_serves_until_ctrl_c_and_only_with_its_token(tmp_path):
    kept = len(curate(EXAMPLE, tmp_path).kept)
    with command("view", tmp_path) as server, httpx.Client(base_url=server.root, follow_redirects=True) as client:
        for path in ("/", "/records", "/static/view.js", "/?token=wrong", "/?token=한글"):
            assert client.get(path).status_code == 403
        page = client.get(server.address)
        assert f"{kept} rows kept" in page.text and "token" not in str(page.url)
        assert "default-src 'none'; script-src 'self'; style-src 'self'" in page.headers["Content-Security-Policy"]
        assert server.stop()[0] == 0
