"""A proxy in front of the tests' S3 server, which a test teaches the habits of a real store."""

import http.client
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def error(status, code, **headers):
    return Response(
        status, f"<Error><Code>{code}</Code><Message>about test-access-key</Message></Error>".encode(), headers
    )


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    upstream: str

    @property
    def bucket(self):
        return urlsplit(self.target).path.split("/")[1]

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def region(self):
        """The region that it is signed for, or None if it is anonymous."""
        return (scope := re.search(r"/\d{8}/(.*?)/s3/", self.headers.get("authorization", ""))) and scope[1]

    def forward(self):
        """Sign it anew, since the test may have changed it, and return the real server's answer."""
        kept = {name: value for name, value in self.headers.items() if name in ("range", "if-match", "if-none-match")}
        signed = AWSRequest(self.method, self.upstream + self.target, kept, self.body)
        keys = Credentials("test-access-key", "test-secret-key")
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(signed)
        connection = http.client.HTTPConnection(urlsplit(self.upstream).netloc)
        connection.request(self.method, self.target, self.body, dict(signed.headers))
        with connection.getresponse() as answer:
            return Response(answer.status, answer.read(), {name.lower(): value for name, value in answer.getheaders()})


@contextmanager
def s3_proxy(upstream, answer, tls=None):
    """Yield the URL of a server that gives each `Request` to `answer`, and the list of requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle_request(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = self.rfile.read(int(headers.get("content-length", 0)))
            requests.append(request := Request(self.command, self.path, headers, body, upstream))
            response = answer(request) or request.forward()
            self.send_response_only(response.status)
            response.headers.pop("transfer-encoding", None)
            if self.command != "HEAD":
                response.headers["content-length"] = len(response.body)
            for name, value in response.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else response.body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}", requests
        server.shutdown()
