"""`predict` on videos: the frames that are read, their results, and the drawn copy."""

import csv
import itertools
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from helpers import COLOURS, abreast, answer, refusal, save_image, train
from PIL import Image
from test_python_api import forked_replicas  # noqa: F401

from abreast.config.errors import InputError
from abreast.config.plan import PlanOverrides
from abreast.config.sections import DataConfig
from abreast.data import video
from abreast.data.decode import decode
from abreast.data.item import Item, Location
from abreast.data.listing import unlabelled_items
from abreast.data.storage import fetch
from abreast.launcher import inference
from abreast.report.predictions import Drawings
from abreast.report.video import video_file
from abreast.runs.events import Problem
from abreast.runs.folder import open_run
from abreast.tasks.table import all_label_types

RED = (200, 30, 30)


def write(name, frames, codec="h264", rate=30, milliseconds=None, set_up=None, **container_options):
    with av.open(name, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv444p" if stream.width % 2 else "yuv420p"
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if set_up:
            set_up(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.uint8(pixels), "rgb24")
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return name


def read(name):
    events = []
    return list(video.read_frames(Item(name, Location(name)), events.append)), events


def greys(count, size=(32, 48)):
    return [np.full((*size, 3), 20 + 10 * number) for number in range(count)]


def marked(size=(32, 48)):
    """A black frame that is red in its top left quarter."""
    pixels = np.zeros((*size, 3))
    pixels[: size[0] // 2, : size[1] // 2] = RED
    return pixels


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "h264"),
        ("a.MOV", "h264"),
        ("a.avi", "h264"),
        ("a.mkv", "h264"),
        ("a.ts", "h264"),
        ("a.webm", "vp9"),
        ("a.mpg", "mpeg2video"),
    ],
)
def test_every_frame_is_read_in_order_with_its_time(name, codec):
    frames, events = read(write(name, greys(20), codec, rate=25))
    assert video.is_video(name)
    assert not events
    assert [frame.time.number for frame in frames] == list(range(20))
    assert [frame.time.seconds for frame in frames] == pytest.approx(np.arange(20) / 25)
    assert [frame.pixels.mean() for frame in frames] == pytest.approx(20 + 10 * np.arange(20), abs=4)


@pytest.mark.parametrize(("degrees", "mirrored"), list(itertools.product((0, 90, 180, -90), (False, True))))
def test_a_phone_s_video_is_turned_as_a_player_turns_it(degrees, mirrored):
    name = write(
        "a.mp4", [marked()] * 2, set_up=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    expected = np.rot90(marked(), degrees // 90)[:, :: -1 if mirrored else 1]
    for frame in read(name)[0]:
        assert frame.pixels.shape == expected.shape
        assert np.abs(frame.pixels - expected).mean() < 8


def test_wide_pixels_are_made_square():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    assert read(write("a.mp4", greys(2), set_up=widen))[0][0].pixels.shape == (32, 64, 3)


def test_joined_recordings_keep_one_size_and_rising_times():
    parts = write("1.ts", greys(5), rate=25), write("2.ts", greys(5, (64, 64)), rate=25)
    Path("joined.ts").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    frames, _ = read("joined.ts")
    assert {frame.pixels.shape for frame in frames} == {(32, 48, 3)}
    assert [frame.time.seconds for frame in frames] == pytest.approx(np.arange(10) / 25)


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_truncated_video_gives_its_frames_and_a_warning(name, options):
    noise = np.random.default_rng(0).integers(0, 255, (60, 64, 64, 3))
    content = Path(write(name, noise, **options)).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    frames, (note,) = read(name)
    assert 10 < len(frames) < 40
    assert note.is_warning
    assert f"cut short: {len(frames)} frames could be read" in note.text


@pytest.mark.parametrize("kind", ["no index", "empty", "text", "playlist"])
def test_what_cannot_be_opened_is_one_problem(kind):
    whole = Path(write("whole.mp4", greys(5))).read_bytes()
    playlist = b"ffconcat version 1.0\nfile whole.mp4\n"
    Path("a.mp4").write_bytes(
        {"no index": whole[: whole.index(b"moov") - 4], "empty": b"", "text": b"hello", "playlist": playlist}[
            kind
        ]
    )
    frames, (problem,) = read("a.mp4")
    assert not frames
    assert problem.reason.startswith("the file is empty" if kind == "empty" else "not a video")


def test_without_the_library_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"a\.mp4 needs PyAV: pip install 'abreast\[video\]'"):
        read("a.mp4")


def test_large_frames_share_a_bounded_buffer(monkeypatch):
    monkeypatch.setattr(video, "MAX_BUFFER_BYTES", 3 * 32 * 48 * 3 + 100)
    frames, _ = read(write("a.mp4", greys(3)))
    buffer = video.FrameBuffer(frames[0], 1000)
    assert buffer.capacity == 3
    for location, frame in [(buffer.put(slot, frame), frame) for slot, frame in enumerate(frames)]:
        assert np.array_equal(decode(fetch(location)), frame.pixels)


@pytest.mark.parametrize(
    ("name", "timing"),
    [
        ("a.mp4", {"rate": Fraction(30000, 1001)}),
        ("a.avi", {"rate": 12}),
        ("a.mkv", {"milliseconds": [0, 30, 70, 500, 520, 1000]}),
    ],
)
def test_a_copy_has_the_same_times_and_colours_and_even_sides(name, timing):
    frames, _ = read(write(name, [marked((33, 49))] * 6, **timing))
    with video_file(Path("copy.mp4"), (49, 33), frames[0].time) as add:
        for time, pixels in frames:
            add(Image.fromarray(pixels), time)
    copies, events = read("copy.mp4")
    assert not events
    assert [copy.time.seconds for copy in copies] == [frame.time.seconds for frame in frames]
    assert copies[-1].pixels.shape == (34, 50, 3)
    assert copies[-1].pixels[4, 4] == pytest.approx(RED, abs=6)  # BT.601 for BT.709 is off by 15
    with av.open("copy.mp4") as container:
        (stream,) = container.streams
        assert (stream.codec.name, stream.pix_fmt) == ("h264", "yuv420p")
        assert stream.average_rate == timing.get("rate", stream.average_rate)
    if "milliseconds" in timing:
        assert [round(1000 * frame.time.seconds) for frame in frames] == timing["milliseconds"]


@pytest.mark.parametrize(("width", "message"), [(20_000, "too large for H.264"), (48, "no H.264 encoder")])
def test_a_failure_of_the_encoder_is_one_message_and_leaves_no_file(finished, monkeypatch, width, message):
    if width == 48:
        real = av.open

        def without_encoder(*arguments, **options):
            container = real(*arguments, **options)
            return SimpleNamespace(add_stream=lambda *_: container.add_stream("none"), close=container.close)

        monkeypatch.setattr(av, "open", without_encoder)
    save_image("frame.png", marked((16, width)))
    time = video.FrameTime(0, 0, Fraction(1, 25), Fraction(25))
    prediction = {"path": "a.mp4", "label": "red", "score": 1.0}
    with (
        pytest.raises(InputError, match=f"Cannot draw a.mp4 into drawn: .*{message}"),
        Drawings(Path("drawn"), open_run(Path(finished["run"])), None) as drawings,
    ):
        drawings.add(prediction, Location("frame.png"), time)
    assert not any(Path("drawn").iterdir())


@pytest.mark.slow
def test_videos_after_many_images_are_known_to_be_videos(finished, monkeypatch):
    def predicted(*paths):
        found = inference.predict(Path(finished["run"]), paths, {}, PlanOverrides(replicas=1), events.append)
        return [(each.document["path"], each.document.get("frame", "no key")) for each in found]

    monkeypatch.setattr(inference, "MAX_ROUND_IMAGES", 1)  # so that only the first image is looked at
    events = []
    Path("clips").mkdir()
    write("clips/a.mp4", greys(2))
    save_image("b.png", marked())
    assert predicted("b.png", "clips") == [("b.png", None), ("clips/a.mp4", 0), ("clips/a.mp4", 1)]
    Path("list.csv").write_text("path\nb.png\nclips/a.mp4\n")
    assert [frame for _, frame in predicted("list.csv")] == ["no key"]
    assert ["it is a video" in event.reason for event in events if isinstance(event, Problem)] == [True]


def test_a_folder_s_videos_count_only_if_it_has_no_images():
    def listed():
        items = unlabelled_items(["folder"], DataConfig(source=""), all_label_types(), events.append)
        return [item.name for item in items]

    events = []
    Path("folder").mkdir()
    write("folder/a.mp4", greys(2))
    assert listed() == ["folder/a.mp4"]
    save_image("folder/b.png", marked())
    assert listed() == ["folder/b.png"]
    assert "such as folder/a.mp4, are left out" in events[0].text


@pytest.mark.slow
def test_each_frame_gets_the_prediction_of_its_image_and_a_drawn_copy(finished):
    names = [name for name in COLOURS for _ in range(50)]  # several rounds
    write("clip.mp4", [np.full((64, 64, 3), COLOURS[name]) for name in names], rate=50)
    save_image("last.png", read("clip.mp4")[0][-1].pixels)
    Path("bad.mp4").write_text("hello")
    Path("drawn").mkdir()
    Path("drawn/clip.mp4").write_text("earlier")
    paths = "last.png", "clip.mp4", "bad.mp4", "clip.mp4"
    image, *frames = answer("predict", finished["run"], *paths, "--draw", "--out", "frames.csv")
    expected = [("clip.mp4", number, number / 50, name) for number, name in enumerate(names)] * 2
    assert [(each["path"], each["frame"], each["time"], each["label"]) for each in frames] == expected
    assert (image["frame"], image["time"]) == (None, None)
    assert image["score"] == pytest.approx(frames[-1]["score"], abs=1e-5)
    rows = list(csv.reader(Path("frames.csv").read_text().splitlines()))
    assert rows[0] == ["path", "frame", "time", "label", "score"]
    assert [rows[1][:3], rows[3][:3]] == [["last.png", "", ""], ["clip.mp4", "1", "0.02"]]

    assert sorted(path.name for path in Path("drawn").iterdir()) == [
        "clip-2.mp4",
        "clip-3.mp4",
        "clip.mp4",
        "last.jpg",
    ]
    drawn, _ = read("drawn/clip-3.mp4")
    assert [frame.time.seconds for frame in drawn] == [each["time"] for each in frames[:150]]
    assert drawn[-1].pixels[-1, -1] == pytest.approx(COLOURS[names[-1]], abs=10)
    assert drawn[-1].pixels[0, 0].max() < 50  # the caption's background
    assert "bad.mp4: not a video" in refusal("predict", finished["run"], "bad.mp4")


@pytest.mark.slow
def test_a_folder_of_images_that_is_named_like_a_video_has_no_frames(finished):
    save_image("clip.mp4/1.png", marked())
    (prediction,) = answer("predict", finished["run"], "clip.mp4", "--replicas", 1)
    assert "frame" not in prediction


@pytest.mark.slow
def test_masks_and_their_drawing_have_the_size_of_the_upright_frame():
    for number in range(6):
        save_image(f"data/images/{number}.png", marked())
        save_image(f"data/masks/{number}.png", marked()[..., 0] > 0)
    train(
        "data",
        "run",
        "--task segment --model test_resnet --no-pretrained --image-size 32 --steps 2 --replicas 1",
    )
    write("clip.mp4", [marked()] * 3, set_up=lambda stream: stream.set_display_rotation(90))
    lines = abreast("predict", "run", "clip.mp4", "--draw", "--replicas", 1).stdout.splitlines()
    mask = Path("predicted/clip-000002.png").absolute()
    assert lines[2].split("\t") == ["clip.mp4", "2", "0.066667", str(mask)]
    assert Image.open(mask).size == (32, 48)
    assert [frame.pixels.shape for frame in read("drawn/clip.mp4")[0]] == [(48, 32, 3)] * 3
