"""Picture-sized arrays, and the limit on an episode's size."""

import copy
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import rollmill
from rollmill._api.replay import replay
from rollmill._api.rescore import rescore
from rollmill.runtime.dataset.codecs import OutsideSpace, codec_for
from rollmill.runtime.dataset.manifest import FrameStorage
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.spaces import spec_of_space
from rollmill.runtime.driver.progress import ProgressListener
from rollmill.runtime.exports.export import export
from support.screens import screen_at
from support.strategies import plain
from support.tools import ROOT, world


def screens(name, **settings):
    return {"type": f"{ROOT}/tests/support/screens.py:{name}", **settings}


def frame_codec(shape, dtype=np.uint8):
    return codec_for(spec_of_space(spaces.Box(0, 255, shape, dtype)), FrameStorage.BINARY)


@given(st.lists(st.integers(11, 40), min_size=3, max_size=3), st.integers(0, 2**31))
def test_a_frame_comes_back_exactly_whatever_its_memory_order(shape, seed):
    codec = frame_codec(tuple(shape))
    frame = np.random.default_rng(seed).integers(0, 256, shape[::-1], np.uint8).T
    (restored,) = codec.from_arrow(codec.to_arrow([codec.encode(frame, set())]))
    assert codec.type == pa.binary()
    assert data_equivalence(restored, frame, exact=True)
    assert restored.flags.writeable


@pytest.mark.parametrize(("shape", "dtype"), [((1023,), np.uint8), ((64, 64), np.float32), ((64, 64), np.int16)])
def test_other_arrays_stay_lists(shape, dtype):
    assert pa.types.is_fixed_size_list(frame_codec(shape, dtype).type)


@pytest.mark.parametrize("value", [np.zeros((64, 32), np.uint8), np.full((32, 64), 256), np.full((32, 64), 0.5)])
def test_a_frame_that_would_be_stored_wrongly_is_refused(value):
    with pytest.raises(OutsideSpace):
        frame_codec((32, 64)).encode(value, set())


@pytest.mark.usefixtures("ray_instance")
def test_frames_decode_with_the_documented_line(collect):
    summary, (episode,) = collect(screens("Screen"), limits={"max_steps": 3})
    shape = json.loads((summary.output / "run.json").read_text())["spaces"]["observation"]["shape"]
    (row,) = pq.read_table(summary.output / "data").to_pylist()
    for step, frame in enumerate(row["observations"]):
        pixels = np.frombuffer(pa.decompress(frame, np.prod(shape), "zstd"), np.uint8).reshape(shape)
        assert np.array_equal(pixels, screen_at(step))
        assert np.array_equal(pixels, episode.observations[step])
    assert type(episode.observations) is list


@pytest.mark.parametrize("environment", [screens("Screen"), world("Kaleidoscope")])
def test_both_layouts_load_and_export_the_same(collect, tmp_path, environment):
    loaded, exported = [], []
    for frames in ("binary", "list"):
        summary, episodes = collect(
            environment, output=frames, tasks=2, limits={"max_steps": 3}, storage={"frames": frames}
        )
        loaded.append([episode.observations for episode in episodes])
        export(StoredRun(summary.output), "transitions", str(tmp_path / f"{frames}.parquet"))
        exported.append(pq.read_table(tmp_path / f"{frames}.parquet").sort_by("eps_id"))
    assert data_equivalence(plain(loaded[0]), plain(loaded[1]), exact=True)
    assert exported[0].equals(exported[1])
    assert "uint8" in str(pq.read_table(tmp_path / "list" / "data").schema.field("observations").type)


def test_a_resumed_run_keeps_its_layout(collect):
    collect(screens("Screen"), limits={"max_steps": 1}, storage={"frames": "list"})
    summary, episodes = collect(screens("Screen"), tasks=2, limits={"max_steps": 1})
    assert len(episodes) == 2
    assert len({pq.read_schema(shard).to_string() for shard in (summary.output / "data").iterdir()}) == 1


async def test_frames_are_replayed_and_rescored(collect, tmp_path):
    summary, _ = collect(screens("Screen"), tasks=2, limits={"max_steps": 20})
    comparison = await replay(StoredRun(summary.output), None, [], ProgressListener())
    assert (comparison.episodes, comparison.different, comparison.failed) == (2, 0, 0)

    (tmp_path / "graders.json").write_text(json.dumps({"graders": [screens("grade_by_last_screen")]}))
    output = str(tmp_path / "rescored")
    await rescore(StoredRun(summary.output), str(tmp_path / "graders.json"), output, [], ProgressListener())
    assert [episode.total_reward for episode in rollmill.load(output)] == [screen_at(20).sum()] * 2


def test_an_environment_can_read_and_copy_its_own_old_frames(collect):
    def check_history(episode, task, environment):
        history = environment.get_state().observation_history
        return all(
            np.array_equal(seen.data, screen_at(step)) and seen.metadata == {"step": step}
            for copied in (history, copy.deepcopy(history))
            for step, seen in enumerate(copied, 1)
        )

    _, (episode,) = collect(screens("Screen"), graders=[check_history], limits={"max_steps": 30})
    assert episode.scores == {check_history.__qualname__: 1}


def test_an_episode_holds_only_the_latest_frames_uncompressed(collect):
    _, (episode,) = collect(screens("Screen", counts_frames=True), limits={"max_steps": 100})
    assert max(info["alive"] for info in episode.infos) <= 13


def test_an_episode_over_the_size_limit_fails_as_soon_as_it_is(collect):
    limits = {"max_steps": 10**6, "max_episode_size": "100KiB", "attempts": 1}
    summary, episodes = collect(screens("Screen", is_noise=True), limits=limits)
    assert not episodes
    (error,) = pq.read_table(summary.output / "errors").to_pylist()
    assert error["stage"] == "record"
    assert "(limits.max_episode_size) after 8 steps" in error["error"]
