"""One stage of Wan 2.1 text-to-video on diffusers. Each loads only its own part of the checkpoint."""

import argparse
from dataclasses import dataclass, fields
from typing import Any

import torch
import torch.distributed as dist
from diffusers import WanPipeline

from lockstep_handler import Handler, InvalidItem, Item, load_tensor, save_tensor

TEXT_TOKENS, FRAMES_PER_SECOND = 512, 16


@dataclass
class Request:
    """A task's params, with the names and defaults of diffusers."""

    prompt: str
    negative_prompt: str = ""
    height: int = 480
    width: int = 832
    num_frames: int = 81
    num_inference_steps: int = 50
    guidance_scale: float = 5.0
    seed: int = 0

    @staticmethod
    def of(item: Item) -> "Request":
        try:
            others = {"custom_id", "results", *item.inputs}
            request = Request(**{name: value for name, value in item.params.items() if name not in others})
        except TypeError as error:
            raise InvalidItem(str(error)) from None
        for field in fields(request):
            if type(getattr(request, field.name)) not in ((int, float) if field.type is float else (field.type,)):
                raise InvalidItem(f"{field.name} has the wrong type")
        if min(request.height, request.width, request.num_frames, request.num_inference_steps) < 1:
            raise InvalidItem("height, width, num_frames and num_inference_steps must be positive")
        if request.height % 16 or request.width % 16 or request.num_frames % 4 != 1:
            raise InvalidItem("height and width must be multiples of 16, and num_frames one more than a multiple of 4")
        return request


class Stage(Handler):
    part: str  # of the pipeline, that this stage loads
    gpu_dtype = torch.bfloat16
    most_ranks = 1

    def __init__(self, model: str) -> None:
        self.model = model

    def setup(self) -> None:
        if self.world_size > self.most_ranks:
            raise ValueError(f"this stage uses {self.most_ranks} rank(s); pass that as --tensor-parallel-size")
        torch.set_grad_enabled(False)
        gpu = torch.cuda.is_available()
        self.device = torch.device(f"cuda:{self.local_rank}" if gpu else "cpu")
        if gpu:
            torch.cuda.set_device(self.device)
        if self.world_size > 1:
            dist.init_process_group("nccl" if gpu else "gloo")
        others = dict.fromkeys({"text_encoder", "transformer", "transformer_2", "vae"} - {self.part})
        dtype = self.gpu_dtype if gpu else torch.float32
        self.pipe = WanPipeline.from_pretrained(self.model, dtype=dtype, **others).to(self.device)
        if self.pipe.config.boundary_ratio is not None or self.pipe.config.expand_timesteps:
            raise ValueError(f"{self.model} is a Wan 2.2 checkpoint, and this example runs Wan 2.1")


class TextEncoder(Stage):
    part = "text_encoder"

    def preprocess(self, item: Item) -> Request:
        return Request.of(item)

    def process(self, batch: list[Request]) -> list[torch.Tensor]:
        options = {"max_sequence_length": TEXT_TOKENS, "device": self.device}
        return [torch.cat(self.pipe.encode_prompt(r.prompt, r.negative_prompt, **options)) for r in batch]

    def postprocess(self, item: Item, result: torch.Tensor) -> None:
        save_tensor(result, item.outputs["context.pt"])


class Denoiser(Stage):
    """On two ranks, one runs the pass with the prompt while the other runs the pass with the negative prompt."""

    part = "transformer"
    most_ranks = 2

    def preprocess(self, item: Item) -> tuple[Request, torch.Tensor]:
        return Request.of(item), load_tensor(item.inputs["context.pt"], self.device).to(self.pipe.transformer.dtype)

    def process(self, batch: list[tuple[Request, torch.Tensor]]) -> list[torch.Tensor]:
        return [self.denoise(request, context) for request, context in batch]

    def denoise(self, r: Request, context: torch.Tensor) -> torch.Tensor:
        scheduler, channels = self.pipe.scheduler, self.pipe.transformer.config.in_channels
        scheduler.set_timesteps(r.num_inference_steps, device=self.device)
        scheduler.set_begin_index(0)
        noise = torch.Generator().manual_seed(r.seed)  # the same on both ranks
        latents = self.pipe.prepare_latents(
            1, channels, r.height, r.width, r.num_frames, torch.float32, self.device, noise
        )
        for step, t in enumerate(scheduler.timesteps):
            self.check_cancelled()
            latents = scheduler.step(self.guided(latents, t, context, r.guidance_scale), t, latents).prev_sample
            self.progress(step=step + 1, steps=r.num_inference_steps)
        return latents

    def guided(self, latents: torch.Tensor, t: torch.Tensor, context: torch.Tensor, scale: float) -> torch.Tensor:
        def predict(which: int) -> torch.Tensor:
            return self.pipe.transformer(latents.to(context.dtype), t.expand(1), context[which : which + 1]).sample

        if scale <= 1:
            return predict(0)
        if self.world_size == 1:
            wanted, unwanted = predict(0), predict(1)
        else:
            own = predict(self.rank).contiguous()
            wanted, unwanted = torch.empty_like(own), torch.empty_like(own)
            dist.all_gather([wanted, unwanted], own)
        return unwanted + scale * (wanted - unwanted)

    def postprocess(self, item: Item, result: torch.Tensor) -> None:
        save_tensor(result, item.outputs["latents.pt"])


class Decoder(Stage):
    part = "vae"
    gpu_dtype = torch.float32
    overlap_steps = True  # the GPU decodes the next video while this one is compressed

    def preprocess(self, item: Item) -> torch.Tensor:
        return load_tensor(item.inputs["latents.pt"], self.device)

    def process(self, batch: list[torch.Tensor]) -> list[torch.Tensor]:
        vae = self.pipe.vae
        mean = torch.tensor(vae.config.latents_mean, device=self.device).view(-1, 1, 1, 1)
        scale = 1 / torch.tensor(vae.config.latents_std, device=self.device).view(-1, 1, 1, 1)
        return [vae.decode(latents / scale + mean).sample for latents in batch]

    def postprocess(self, item: Item, result: torch.Tensor) -> dict[str, Any]:
        first, *rest = self.pipe.video_processor.postprocess_video(result, output_type="pil")[0]
        duration = round(1000 / FRAMES_PER_SECOND)
        first.save(item.outputs["video.webp"], save_all=True, append_images=rest, duration=duration, lossless=True)
        return {"frames": 1 + len(rest), "width": first.width, "height": first.height}


STAGES = {"text": TextEncoder, "dit": Denoiser, "vae": Decoder}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--model", default="Wan-AI/Wan2.1-T2V-1.3B-Diffusers", help="Hugging Face name or folder")
    args = parser.parse_args()
    STAGES[args.stage](args.model).serve()
    if dist.is_initialized():
        dist.destroy_process_group()
