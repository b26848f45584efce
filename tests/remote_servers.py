"""A web server, an S3 bucket and a model hub, each serving a dict of bytes on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Web(BaseHTTPRequestHandler):
    """`server.sent` counts each object's bytes. `server.cut_at` ends the next body early."""

    protocol_version = "HTTP/1.1"  # S3's client waits for "100 Continue"

    def log_message(self, *_):
        pass

    def parse_request(self):
        parsed = super().parse_request()
        url = urlsplit(self.path)
        self.key, self.query = unquote(url.path).lstrip("/"), parse_qs(url.query)
        self.server.requests.append((self.command, self.path, self.headers.get("Authorization")))
        return parsed

    def answer(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_object(self, key):
        if self.server.refuses or key not in self.server.objects:
            return self.answer(self.server.refuses or 404)
        data, status = self.server.objects[key], 200
        headers = {"ETag": f'"{tag(data)}"', "Last-Modified": DATE} if self.server.tags else {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and self.server.ranges:
            start, stop = int(asked[1]), min(len(data), int(asked[2] or len(data)) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            data, status = data[start:stop], 206
        length = len(data)
        if self.command == "GET":
            data, self.server.cut_at = data[: self.server.cut_at], None
            self.server.sent[key] = self.server.sent.get(key, 0) + len(data)
        self.answer(status, data, headers, length)

    def do_GET(self):
        self.send_object(self.key)

    def do_HEAD(self):
        if "X-Amz-Credential" in self.query:  # a signature covers the method, which was GET
            return self.answer(403)
        self.do_GET()

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))


class Bucket(Web):
    """Objects are named `bucket/key`."""

    def do_GET(self):
        if "list-type" not in self.query:
            return self.send_object(self.key)
        bucket, prefix = self.key.strip("/") + "/", self.query.get("prefix", [""])[0]
        files, folders = [], set()
        for name, data in sorted(self.server.objects.items()):
            if name.startswith(bucket + prefix):
                folder, slash, _ = name.removeprefix(bucket + prefix).partition("/")
                if slash and "delimiter" in self.query:
                    common = f"<Prefix>{prefix}{folder}/</Prefix>"
                    folders.add(f"<CommonPrefixes>{common}</CommonPrefixes>")
                else:
                    files.append(
                        f"<Contents><Key>{escape(name.removeprefix(bucket))}</Key><Size>{len(data)}"
                        f'</Size><ETag>"{tag(data)}"</ETag></Contents>'
                    )
        listing = f"<KeyCount>{len(files) + len(folders)}</KeyCount>" + "".join([*files, *folders])
        self.answer(200, f"<ListBucketResult>{listing}</ListBucketResult>".encode())

    def do_PUT(self):
        data = self.body()
        if self.server.refuses or self.key.endswith(self.server.read_only):
            return self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        self.server.objects[self.key] = data
        self.answer(200, headers={"ETag": f'"{tag(data)}"'})

    def do_DELETE(self):
        self.server.objects.pop(self.key, None)
        self.answer(204)

    def do_POST(self):  # deletes several
        for key in re.findall(r"<Key>(.*?)</Key>", self.body().decode()):
            self.server.objects.pop(f"{self.key.strip('/')}/{key}", None)
        self.answer(200, b"<DeleteResult></DeleteResult>")


class Hub(Web):
    """One dataset repository, `lab/demos`."""

    def entries(self):
        files = {
            name: {"type": "file", "path": name, "size": len(data), "oid": tag(data)}
            for name, data in self.server.objects.items()
        }
        folders = {name[:i] for name in files for i, letter in enumerate(name) if letter == "/"}
        return files | {name: {"type": "directory", "path": name, "oid": "0"} for name in folders}

    def do_GET(self):
        if found := re.fullmatch(r"datasets/lab/demos/resolve/main/(.*)", self.key):
            return self.send_object(found[1])
        reply = {"id": "lab/demos", "sha": "0" * 40}
        if found := re.fullmatch(r"api/datasets/lab/demos/tree/main/?(.*)", self.key):
            deep = self.query.get("recursive", [""])[0].lower() == "true"
            under = re.escape(found[1] + "/" * bool(found[1])) + (".+" if deep else "[^/]+")
            reply = [entry for name, entry in self.entries().items() if re.fullmatch(under, name)]
        self.answer(200, json.dumps(reply).encode())

    def do_POST(self):
        paths = parse_qs(self.body().decode())["paths"]
        self.answer(200, json.dumps([e for n, e in self.entries().items() if n in paths]).encode())


def tag(data):
    return hashlib.md5(data).hexdigest()


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.objects, server.sent, server.requests = {}, {}, []
        server.cut_at = server.refuses = None
        server.ranges = server.tags = True
        server.read_only = ()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
