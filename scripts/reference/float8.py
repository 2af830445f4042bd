"""Record how PyTorch converts the floats of one byte, in device/testdata/float8.json."""

import json
from pathlib import Path

import torch

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
MAX_E4M3 = 448


def bits(values: torch.Tensor) -> list[int]:
    result: list[int] = values.view(torch.uint32).tolist()
    return result


def around(values: torch.Tensor) -> torch.Tensor:
    """Return the values, and the float32 on either side of each."""
    return torch.cat([values.nextafter(torch.tensor(limit)) for limit in (0.0, torch.inf)] + [values])


def main() -> None:
    torch.manual_seed(1)
    codes = torch.arange(256, dtype=torch.uint8)
    levels = codes[:127].view(E4M3).float()
    ties = (levels[:-1] + levels[1:]) / 2
    sizes = torch.cat([around(levels), around(ties), 2 ** (torch.rand(200) * 21 - 12)]).clamp(max=MAX_E4M3)
    inputs = {E4M3: torch.cat([sizes, -sizes]), E8M0: codes[:255].view(E8M0).float()}
    record = {
        name: {
            "widened": bits(codes.view(dtype).float()),
            "inputs": bits(inputs[dtype]),
            "narrowed": inputs[dtype].to(dtype).view(torch.uint8).tolist(),
        }
        for name, dtype in {"E4M3": E4M3, "E8M0": E8M0}.items()
    }
    path = Path(__file__).resolve().parents[2] / "device" / "testdata" / "float8.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
