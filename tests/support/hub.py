"""A mock of the Hugging Face Hub on the loopback address."""

import hashlib
import json
from contextlib import contextmanager
from urllib.parse import urlparse

from tests.support.serving import serving


@contextmanager
def mock_hub(monkeypatch, cache, revisions):
    """Serves any model's name from `revisions`, as {"main": folder}, to this process. Yields the files asked for."""
    commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in revisions}
    asked = []

    def reply(url):
        parts = urlparse(url).path.split("/")
        revision = next((name for name, commit in commits.items() if name in parts or commit in parts), "main")
        files = {path.name: path.read_bytes() for path in revisions[revision].iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if "tree" in parts:
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            return 200, json.dumps(listing).encode()
        if "api" in parts:
            about = {"id": "/".join(parts[3:5]), "sha": commits[revision]}
            return 200, json.dumps(
                about | {"siblings": [{"rfilename": name, "size": len(files[name])} for name in files]}
            ).encode()
        asked.append(name := parts[-1])
        if name not in files:
            return 404, b""
        return 200, files[name], {"ETag": tags[name], "X-Repo-Commit": commits[revision]}

    with serving(reply) as url, monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.constants.ENDPOINT", url)
        patch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield asked
