"""Writes four MPEG-4 clips of 320 by 240, each about a second long."""

import av

for number in range(4):
    pattern = f"testsrc2=size=320x240:rate=24:duration={0.75 + number / 6}"
    with av.open(pattern, format="lavfi") as source, av.open(f"clip-{number}.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=24, width=320, height=240)
        for frame in source.decode(video=0):
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode())
