"""The files that ONNX Runtime and OpenVINO run. Each is made once for a model's weights, and kept."""

import copy
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn

import inductor_detops

from .peers import import_openvino

_OPSET = 17


class Exports:
    def __init__(self, folder: Path, model: nn.Module, image: Tensor) -> None:
        digest = hashlib.sha256(f"{torch.__version__} {inductor_detops.__version__} {model}".encode())
        for tensor in (image, *model.state_dict().values()):
            digest.update(tensor.contiguous().numpy())
        self._model, self._image, self._folder = model, image, folder / digest.hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)

    def _file(self, name: str, write: Callable[[Path], object]) -> Path:
        """Under ``--together`` several processes ask at once. A file gets its name only when it is whole."""
        path = self._folder / name
        with FileLock(f"{path}.lock"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Tracing warns of each size that it fixes.
            if not path.exists():
                unfinished = path.with_stem(f"{path.stem}-unfinished")
                write(unfinished)
                # OpenVINO's weights are in a second file.
                for part in sorted(self._folder.glob(f"{unfinished.stem}.*"), key=unfinished.__eq__):
                    part.replace(path.with_suffix(part.suffix))
        return path

    def eager_result(self) -> list[dict[str, Tensor]]:
        return torch.load(self._file("eager.pt", lambda path: torch.save(self._model([self._image]), path)))

    def ours(self) -> Path:
        def write(path: Path) -> None:
            from inductor_detops.deploy.onnx import to_onnx

            program = inductor_detops.export(self._model, [self._image], fixed_size=True)
            to_onnx(program).save(path, external_data=False)

        return self._file("detops.onnx", write)

    def torchvisions(self) -> Path:
        """Its detectors have code of their own for the TorchScript exporter."""
        return self._traced("torchvision", copy.deepcopy(self._model), [self._image])

    def network_in_onnx(self, name: str, network: nn.Module, input: Tensor) -> Path:
        return self._traced(name, network, input)

    def _traced(self, name: str, module: nn.Module, input: object) -> Path:
        def write(path: Path) -> None:
            torch.onnx.export(module, (input,), path, dynamo=False, opset_version=_OPSET)

        return self._file(f"{name}.onnx", write)

    def network_in_openvino(self, name: str, network: nn.Module, input: Tensor) -> Path:
        def write(path: Path) -> None:
            openvino, traced = import_openvino(), torch.jit.trace(network, input, check_trace=False)
            converted = openvino.convert_model(traced, input=list(input.shape), example_input=input)
            openvino.save_model(converted, path, compress_to_fp16=False)

        return self._file(f"{name}.xml", write)
