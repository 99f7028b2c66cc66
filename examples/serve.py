"""Serves a package over HTTP with LitServe, which gathers concurrent requests into batches.

    detops export retinanet_resnet50_fpn --format pt2 --max-images 4 --thresholds --out detector.pt2
    python examples/serve.py detector.pt2 --max-images 4 [--port 8000] [--wait 0.02]

POST /predict takes the JSON of `Query`. The server listens on 127.0.0.1 alone.
"""

import argparse
import io
import os
from collections import defaultdict

import litserve
import torch
import torch._inductor
from fastapi.responses import JSONResponse
from PIL import Image, UnidentifiedImageError
from pydantic import Base64Bytes, BaseModel, Field
from torch import Tensor
from torch.nn.functional import pad

from inductor_detops.zoo.pictures import PictureError, load_picture

LARGEST_SIDE = 2048  # Each picture of a batch, and each mask, is padded to the largest.
LARGEST_REQUEST = 32 << 20


class Query(BaseModel, extra="forbid"):
    image: Base64Bytes  # a picture's file
    score_threshold: float = Field(0.5, ge=0, le=1)
    iou_threshold: float = Field(0.5, ge=0, le=1)
    max_detections: int = Field(100, ge=0, le=300)


def refusal(cause: str) -> JSONResponse:
    """It is returned, since LitServe gives an error that is raised to every request of the batch."""
    return JSONResponse({"detail": cause}, status_code=422)


class Detector(litserve.LitAPI):
    def __init__(self, path: str, max_images: int, wait: float) -> None:
        super().__init__(max_batch_size=max_images, batch_timeout=wait)
        self.path = path

    def setup(self, device: str) -> None:
        self.package = torch._inductor.aoti_load_package(self.path)
        # A package for other inputs, or for fewer images, fails here and not in a request.
        self.detect([torch.zeros(3, 64, 64)] * self.max_batch_size, (0.5, 0.5, 1))

    def decode_request(self, request: Query):
        try:
            if max(Image.open(io.BytesIO(request.image)).size) > LARGEST_SIDE:
                return refusal(f"the picture has a side of more than {LARGEST_SIDE} pixels")
            image = load_picture(io.BytesIO(request.image))
        except UnidentifiedImageError:
            return refusal("the image is not a picture in a known format")
        except PictureError as error:
            return refusal(f"the picture cannot be read: {str(error).partition(': ')[2]}")
        except Exception as error:  # A decoder raises whatever a damaged file leads it to.
            return refusal(f"the picture cannot be read: {error}")
        return image, (request.score_threshold, request.iou_threshold, request.max_detections)

    def predict(self, requests: list) -> list:
        """A call has one set of thresholds, so the requests that share them share a call."""
        answers, groups = list(requests), defaultdict(list)
        for index, request in enumerate(requests):
            if not isinstance(request, JSONResponse):
                groups[request[1]].append(index)
        for thresholds, indices in groups.items():
            found = self.detect_or_refuse([requests[index][0] for index in indices], thresholds)
            for index, answer in zip(indices, found, strict=True):
                answers[index] = answer
        return answers

    def detect_or_refuse(self, images: list[Tensor], thresholds: tuple) -> list:
        """The package refuses a batch for one picture, such as one that is too thin. Then each is tried alone."""
        try:
            return self.detect(images, thresholds)
        except RuntimeError as error:
            if len(images) == 1:
                return [refusal(str(error))]
            return [self.detect_or_refuse([image], thresholds)[0] for image in images]

    def detect(self, images: list[Tensor], thresholds: tuple) -> list[dict]:
        sizes = torch.tensor([image.shape[1:] for image in images])
        height, width = sizes.amax(0).tolist()
        batch = torch.stack([pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images])
        found = self.package(batch, sizes, *map(torch.tensor, thresholds))
        return [
            {key: found[key][found["image"] == index].tolist() for key in ("boxes", "scores", "labels")}
            | {"batch_size": len(images)}
            for index in range(len(images))
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("package")
    parser.add_argument("--max-images", type=int, required=True, help="as it was exported with; at least 2")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--wait", type=float, default=0.02, help="the seconds for which a batch gathers requests")
    arguments = parser.parse_args()
    if arguments.max_images < 2:
        parser.error("--max-images must be at least 2")
    if not os.path.isfile(arguments.package):
        parser.error(f"{arguments.package} is not a file")
    os.environ.setdefault("OTEL_SDK_DISABLED", "true")  # FastAPI then exports no traces. LitServe has no telemetry.
    detector = Detector(arguments.package, arguments.max_images, arguments.wait)
    server = litserve.LitServer(detector, accelerator="cpu", max_payload_size=LARGEST_REQUEST, disable_openapi_url=True)
    server.run(host="127.0.0.1", port=arguments.port, generate_client_file=False)


if __name__ == "__main__":
    main()
