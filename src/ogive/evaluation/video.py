"""A video of one episode, beside the return distribution that the agent predicts."""

import math
import subprocess
from pathlib import Path

from PIL import Image, ImageOps

from ogive.core.disk import check_writable
from ogive.core.errors import OgiveError
from ogive.core.imports import import_extra
from ogive.evaluation.panel import HEIGHT, Panel
from ogive.evaluation.predictor import Predictor
from ogive.evaluation.rendering import Frame, RgbImage, render_episode

MAX_SECONDS = 600
MAX_FPS = {".mp4": 30, ".gif": 20}
"""Above this frame rate, steps are subsampled."""
MAX_WIDTH = 800
PALETTE_FRAMES = 32
MP4 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -movflags +faststart -f mp4"


def check_video(path: Path, seconds: float) -> None:
    """Validate `path` and `seconds` before the episode runs."""
    if path.suffix.lower() not in MAX_FPS:
        raise OgiveError(f"--video takes a file that ends in .mp4 or .gif, not {str(path)!r}.")
    if not 0 < seconds <= MAX_SECONDS:
        raise OgiveError(f"--video-seconds must be above 0 and at most {MAX_SECONDS}.")
    check_writable(path)
    if path.is_dir():
        raise OgiveError(f"{path} is a directory. Give --video a file's name.")
    _find_ffmpeg()


def write_video(
    temp_path: Path,
    suffix: str,
    predictor: Predictor,
    env: str,
    seed: int,
    deterministic: bool,
    seconds: float,
) -> Frame:
    """Return the last frame. The axes need the whole episode, so images are buffered on disk."""
    widths: list[int] = []

    def save_image(image: RgbImage) -> None:
        """Save `image` at the panel's height and the first image's width, which MP4 needs even."""
        height, width, _ = image.shape
        widths.append(min(2 * math.ceil(HEIGHT * width / height / 2), MAX_WIDTH))
        method = Image.Resampling.NEAREST if height < HEIGHT else Image.Resampling.BOX
        fitted = ImageOps.pad(Image.fromarray(image), (widths[0], HEIGHT), method)
        fitted.save(temp_path.with_name(f"image{len(widths) - 1}.png"), compress_level=1)

    frames, fps = render_episode(
        predictor, env, seed, deterministic, MAX_FPS[suffix], seconds, save_image
    )
    panel = Panel([frame.step for frame in frames], [frame.predicted for frame in frames])
    for index, frame in enumerate(frames):
        chart = Image.fromarray(panel.draw_frame(index, frame.score))
        chart.save(temp_path.with_name(f"panel{index}.png"), compress_level=1)

    inputs = f"-framerate {fps:.6f} -i image%d.png -framerate {fps:.6f} -i panel%d.png"
    # Hold the last frame for one second.
    stacked = f"[0][1]hstack,tpad=stop_mode=clone:stop={math.ceil(fps) - 1}"
    if suffix == ".gif":
        # Choosing colors in the same pass would hold every frame in memory.
        choose = f"hstack,framestep={math.ceil(len(frames) / PALETTE_FRAMES)},palettegen=128"
        _run_ffmpeg(f"{inputs} -lavfi {choose}", temp_path.with_name("palette.png"))
        apply = f"{stacked}[video];[video][2]paletteuse=dither=none"
        _run_ffmpeg(f"{inputs} -i palette.png -lavfi {apply} -f gif", temp_path)
    else:
        _run_ffmpeg(f"{inputs} -lavfi {stacked} {MP4}", temp_path)
    return frames[-1]


def _run_ffmpeg(options: str, output: Path) -> None:
    """Run in the directory of `output`, since ffmpeg would interpret a `%` or `:` in its path."""
    command = [_find_ffmpeg(), "-nostdin", "-y", "-v", "error", *options.split(), output.name]
    result = subprocess.run(command, cwd=output.parent, capture_output=True)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").partition("\n")[0].strip()
        raise OSError(f"ffmpeg ended with status {result.returncode} ({reason})")


def _find_ffmpeg() -> str:
    try:
        return import_extra("imageio_ffmpeg", "video", "--video").get_ffmpeg_exe()
    except RuntimeError as error:
        raise OgiveError(str(error)) from None
