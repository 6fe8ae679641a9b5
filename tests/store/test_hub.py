"""How a model source is resolved to files, tested through `load_classifier` and `load_detector`."""

import hashlib
import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from jaxdet import InputError, load_classifier, load_detector
from tests.support.saved_models import SAVED_MODELS_DIRECTORY

pytestmark = pytest.mark.usefixtures("offline_hub_cache")


OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


@pytest.fixture
def start_hub(monkeypatch):
    """Returns a function that replaces the Hub by a loopback server.

    The server answers with `respond(revision, filename)`: a status, headers and content, or None to disconnect.
    """
    with ExitStack() as stack:

        def start_server(respond):
            class Handler(BaseHTTPRequestHandler):
                def do_HEAD(self):
                    response = respond(*self.path.split("/")[-2:])
                    if response is None:
                        return
                    status, headers, content = response
                    self.send_response_only(status)
                    for name, value in (headers | {"Content-Length": len(content)}).items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    if self.command == "GET":
                        self.wfile.write(content)

                def do_GET(self):
                    self.do_HEAD()

            server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
            stack.callback(server.shutdown)
            url = f"http://127.0.0.1:{server.server_port}"
            monkeypatch.setattr(constants, "ENDPOINT", url)
            monkeypatch.setattr(
                constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
            )
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
            monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

        yield start_server


class MockRepository:
    """A format 1 detector, whose files have no `config_id`, in two commits that differ in the order of the classes."""

    def __init__(self):
        directory = SAVED_MODELS_DIRECTORY / "format-1" / "overfeat"
        self.config = json.loads((directory / "config.json").read_text())
        self.weights = (directory / "model.safetensors").read_bytes()
        self.head = OLD_COMMIT
        self.weights_commits = []

    def respond(self, revision, filename):
        commit = self.head if revision == "main" else revision
        if filename == "config.json":
            classes = ["red", "blue"] if commit == OLD_COMMIT else ["blue", "red"]
            content = json.dumps(self.config | {"classes": classes}).encode()
        else:
            self.weights_commits.append(commit)
            content = self.weights
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content


def test_interrupted_download_does_not_mix_commits(start_hub, monkeypatch):
    repository = MockRepository()

    def disconnect_from_old_weights(revision, filename):
        is_old_weights = filename == "model.safetensors" and repository.head == OLD_COMMIT
        return None if is_old_weights else repository.respond(revision, filename)

    start_hub(disconnect_from_old_weights)
    with pytest.raises(InputError, match="cannot be reached"):
        load_detector("someone/model")
    repository.head = NEW_COMMIT
    assert load_detector("someone/model").classes == ("blue", "red")
    assert set(repository.weights_commits) == {NEW_COMMIT}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_detector("someone/model").classes == ("blue", "red")


def test_update_during_download_does_not_mix_commits(start_hub):
    repository = MockRepository()

    def update_before_weights(revision, filename):
        if filename == "model.safetensors":
            repository.head = NEW_COMMIT
        return repository.respond(revision, filename)

    start_hub(update_before_weights)
    assert load_detector("someone/model").classes == ("red", "blue")
    assert set(repository.weights_commits) == {OLD_COMMIT}


def test_offline_error_lists_download_urls():
    message = r"config\.json and \S+resnet18\.tv_in1k/\S+model\.safetensors into one directory"
    with pytest.raises(InputError, match=message):
        load_classifier("timm/resnet18.tv_in1k")


@pytest.mark.parametrize(
    ("status", "error_code", "message"),
    [
        (404, "RepoNotFound", "neither a directory nor a model"),
        (403, "", "neither a directory nor a model.*403"),
        (403, "GatedRepo", "is gated"),
        (404, "EntryNotFound", r"has no config\.json"),
        (429, "", "rate limit is exceeded.*429"),
        (503, "", "cannot be reached"),
        (None, "", "cannot be reached"),
    ],
)
def test_hub_error_becomes_input_error(start_hub, status, error_code, message):
    start_hub(lambda _revision, _filename: status and (status, {"X-Error-Code": error_code}, b""))
    with pytest.raises(InputError, match=message):
        load_classifier("someone/model")


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors"])
def test_file_as_source_is_rejected(red_classifier_directory, filename):
    with pytest.raises(InputError, match="is a file; pass the directory"):
        load_classifier(red_classifier_directory / filename)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors"])
def test_missing_file_is_named(classifier_directory, filename):
    (classifier_directory / filename).unlink()
    with pytest.raises(InputError, match=f"has no {filename}"):
        load_classifier(classifier_directory)


@pytest.mark.parametrize("source", ["resnet18", "./no/such/directory", "a/b--c", ""])
def test_invalid_source_is_rejected(source):
    with pytest.raises(InputError, match="neither a directory nor a model"):
        load_classifier(source)
