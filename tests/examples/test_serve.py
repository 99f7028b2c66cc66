"""``examples/serve.py``, in a process of its own, with clients that send at once."""

import base64
import contextlib
import http.client
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchvision.transforms.functional import to_pil_image

from inductor_detops.cli import main
from inductor_detops.zoo.pictures import load_picture
from tests.compiling import ROOT
from tests.deploy.batches import in_eager
from tests.detectors import assert_same_detections, photograph, small_retinanet

pytestmark = pytest.mark.examples
MOST, LOOSE, STRICT = 3, (0.01, 0.5, 20), (0.012, 0.2, 7)


def encoded(image):
    to_pil_image(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


# Of one shape. The model scales them to one size, so no answer depends on the others in its batch.
SIZES = {"astronaut": (120, 180), "coffee": (200, 300), "chelsea": (64, 96), "rocket": (160, 240)}
PICTURES = [encoded(photograph(name, size)) for name, size in SIZES.items()]


def request(port, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read()


def send_at_once(port, queries):
    def send(query):
        fields = zip(("score_threshold", "iou_threshold", "max_detections"), query[1], strict=True)
        body = json.dumps({"image": base64.b64encode(query[0]).decode(), **dict(fields)})
        status, answer = request(port, "POST", "/predict", body)
        return status, json.loads(answer)

    with ThreadPoolExecutor(8) as clients:
        return list(clients.map(send, queries))


def assert_right(model, query, answer):
    assert answer[0] == 200, answer
    expected = in_eager(model, [load_picture(io.BytesIO(query[0]))], query[1])
    assert len(expected[0]["boxes"]) >= 5
    assert_same_detections([{key: torch.tensor(answer[1][key]) for key in expected[0]}], expected)


@pytest.fixture(scope="module")
def model():
    return small_retinanet()


@pytest.fixture(scope="module")
def package(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    torch.save(model.state_dict(), folder / "w.pth")
    options = f"--format pt2 --max-images {MOST} --thresholds --weights {folder}/w.pth --out {folder}/detector.pt2"
    assert main(["export", "tests.detectors:small_retinanet", *options.split()]) == 0
    return folder / "detector.pt2"


@contextlib.contextmanager
def started(package, most):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--max-images {most} --port {port} --wait 2".split()
    command = [sys.executable, ROOT / "examples/serve.py", package, *options]
    server = subprocess.Popen(command, cwd=package.parent, start_new_session=True)
    try:
        yield server, port
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # With its workers.
        server.wait()


@pytest.fixture(scope="module")
def port(package):
    with started(package, MOST) as (server, port):
        for _ in range(600):
            assert server.poll() is None, "the server has ended"
            with contextlib.suppress(OSError):
                if request(port, "GET", "/health")[0] == 200:
                    break
            time.sleep(0.5)
        yield port


def test_concurrent_requests_are_batched_and_each_gets_its_own_answer(model, port):
    queries = [(PICTURES[index % 4], STRICT if index % 5 == 4 else LOOSE) for index in range(36)]
    answers = send_at_once(port, queries)
    for query, answer in zip(queries, answers, strict=True):
        assert_right(model, query, answer)
    assert max(answer["batch_size"] for _, answer in answers) == MOST


@pytest.mark.parametrize(
    ("bad", "cause", "batch_size"),
    [
        ((b"no picture", LOOSE), "not a picture", 2),
        ((PICTURES[0][:999], LOOSE), "truncated", 2),
        ((encoded(torch.zeros(3, 8, 3000)), LOOSE), "more than 2048 pixels", 2),
        ((PICTURES[0], (0.5, 0.5, -1)), "max_detections", 2),
        ((encoded(torch.zeros(3, 3, 2000)), LOOSE), "too thin", 1),
    ],
    ids=["no picture", "cut short", "too large", "threshold", "refused by the package"],
)
def test_a_bad_request_fails_alone(model, port, bad, cause, batch_size):
    good, sizes = [(picture, LOOSE) for picture in PICTURES[:2]], set()
    for _ in range(5):  # The three can fall on both sides of a batch's end.
        (status, refusal), *answers = send_at_once(port, [bad, *good])
        assert status == 422 and cause in str(refusal["detail"])
        for query, answer in zip(good, answers, strict=True):
            assert_right(model, query, answer)
        if (sizes := {answer["batch_size"] for _, answer in answers}) == {batch_size}:
            break
    assert sizes == {batch_size}


def test_a_package_for_fewer_images_stops_the_start(package, capfd):
    with started(package, MOST + 1) as (server, _):
        assert server.wait(300) != 0
    assert f"has size {MOST + 1} in dimension 0" in capfd.readouterr().err
