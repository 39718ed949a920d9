"""A mirror of the Hub on loopback. It serves one model's files by name, and lists nothing."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME, COMMIT = "some/model", "c" * 40


class Mirror:
    """`failing` has the status to answer with, by file name, or under "" for every file. `once` is for one request."""

    def __init__(self, folder):
        self.failing, self.once, self.asked, mirror = {}, {}, [], self

        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                mirror.asked.append(self.path)
                name = self.path.rpartition("/")[2]
                exists = self.path.startswith(f"/{NAME}/resolve/") and (Path(folder) / name).is_file()
                status = mirror.failing.get("") or mirror.failing.get(name) or (200 if exists else 404)
                status = mirror.once.pop(name, status)
                content = (Path(folder) / name).read_bytes() if status == 200 else b""
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                if status == 200:
                    self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
                    self.send_header("X-Repo-Commit", COMMIT)
                self.end_headers()
                return content

            def do_GET(self):
                self.wfile.write(self.do_HEAD())

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()


def use(assign, url, cache, offline=False):
    """Point huggingface_hub at `url`. `assign` is `setattr`, or monkeypatch's."""
    from huggingface_hub import constants

    assign(constants, "ENDPOINT", url)
    assign(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    assign(constants, "HF_HUB_CACHE", str(cache))
    assign(constants, "HF_HUB_OFFLINE", offline)
