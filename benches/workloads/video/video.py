"""Decodes a clip, makes it grey and encodes it again, with FFmpeg's libraries."""

import hashlib
import io
from pathlib import Path

import av


def handler(event: dict[str, int], context: object) -> dict[str, object]:
    path, out = Path(__file__).with_name(f"clip-{event['seed'] % 4}.mp4"), io.BytesIO()
    with av.open(str(path)) as clip, av.open(out, "w", format="avi") as grey:
        stream = grey.add_stream("mpeg4", rate=24, width=320, height=240)
        stream.bit_rate = 200_000 + 10_000 * event["seed"]
        # The encoder cuts a frame into a slice for each thread, which would change the result.
        stream.thread_count = clip.streams.video[0].thread_count = 1
        for frame in clip.decode(video=0):
            grey.mux(stream.encode(frame.reformat(format="gray")))
        grey.mux(stream.encode())
    return {"bytes": out.tell(), "sha256": hashlib.sha256(out.getvalue()).hexdigest()}
