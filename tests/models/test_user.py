"""A user's own engine: called directly, and through the command line."""

import dataclasses
import json
import pickle
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from genbench import EngineRequest, EngineSettings, tasks
from genbench.core import assets
from genbench.core.errors import EngineError
from genbench.core.plugin import watched
from genbench.core.records import AssetRecord, Generation, Media, Sample, Settings
from genbench.core.store import RunFolder
from genbench.gate import changes
from genbench.models import random_weights, user, user_imports
from genbench.models.base import Chunk, Output, Placement, Request
from genbench.tasks import audio, datasets
from tests import engines
from tests.models.test_models import KITE, family
from tests.toy import Reverse

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = ("--profile", "mini", "--mode", "performance")


def events(monkeypatch, generate, *prompts):
    """What an engine of the toy task yields for one batch, as (the sample's index, the event)."""
    monkeypatch.setitem(tasks.TASKS, "toy", Reverse)
    settings = Settings(
        workload="toy", family=None, model=None, engine="own.py:load", generation=Generation()
    )
    family = user.UserModel(settings, user.from_function(lambda settings: generate))
    samples = [
        Sample(index=index, inputs={"prompt": prompt}, reference={"text": "secret"})
        for index, prompt in enumerate(prompts)
    ]
    batches = iter([[family.request(sample) for sample in samples], []])
    for request, event in family.load(Placement("cpu")).run(lambda running: next(batches)):
        assert not request.sample.reference
        yield request.sample.index, event.resolved() if isinstance(event, Output) else event


def test_streams_take_turns_and_each_ends_with_its_joined_output(monkeypatch):
    made = events(monkeypatch, lambda requests: [iter(["ab", "c"]), "whole", iter(["d"])], "x", "y", "z")
    assert list(made) == [
        (1, Output("whole")),
        (0, Chunk(2)),
        (2, Chunk(1)),
        (0, Chunk(1)),
        (2, Output("d")),
        (0, Output("abc")),
    ]


def test_a_bad_chunk_ends_its_own_stream_alone(monkeypatch):
    made = events(monkeypatch, lambda requests: [iter(["a", 7, "b"]), iter("cd")], "x", "y")
    outputs = {index: event for index, event in made if isinstance(event, Output)}
    assert outputs == {0: Output(None, "is not a string"), 1: Output("cd")}


def test_an_exception_names_the_clip():
    model = user.UserModel(family("speech").settings, user.from_function(lambda settings: lambda _: 1 / 0))
    sample = Sample(index=3, media={"audio": Media(files=("calls/monday.wav",), seconds=1)})
    with pytest.raises(EngineError, match=r"sample 3 \(monday.wav\)"):
        next(model.load(Placement("cpu")).run(lambda running: [Request(sample, (np.zeros(8),))]))


def test_an_exception_in_a_stream_names_its_sample(monkeypatch):
    made = events(monkeypatch, lambda requests: [(str(1 / number) for number in (1, 0))], "x")
    assert next(made) == (0, Chunk(3))
    with pytest.raises(EngineError, match="ZeroDivisionError on sample 0"):
        next(made)


def test_an_engine_never_sees_the_reference(monkeypatch):
    ((_, output),) = events(monkeypatch, lambda requests: [repr(requests)], "a question")
    assert "a question" in output.data and "secret" not in output.data


@pytest.mark.parametrize(
    ("task", "scenario"),
    [
        ("video", "single-stream"),
        ("image", "offline"),
        ("image", "multi-stream --samples-per-query 2"),
        ("speech", "server --latency-bound 30s --target-qps 200"),
    ],
)
def test_it_runs_in_each_task_and_scenario(genbench, tmp_path, task, scenario):
    engine = engines.write(tmp_path, "print('noise on stdout')")
    run = genbench(
        task, *QUICK, "--engine", engine, "--samples", 4, "--json", "--scenario", *scenario.split()
    )
    assert (run.code, json.loads(run.out)["performance"]["samples"]) == (0, 4)
    assert len(list((run.folder / "outputs").iterdir())) == 4
    record = RunFolder(run.folder).run
    assert record.settings.engine == engine
    assert record.assets["engine"] == AssetRecord(sha256=assets.digest(tmp_path / "engine.py"), pinned=False)
    assert "model" not in record.assets and run.result["division"] == "open"


def test_what_it_is_given(genbench, tmp_path):
    speech = """
        assert (first.prompt, first.seed, first.image, settings.width) == (None,) * 4
        assert (first.audio.dtype, first.audio.ndim, settings.language) == (np.float32, 1, "en")
        assert (settings.model, settings.device, settings.dtype) == ("ours", "cpu", "fp32")
    """
    image = """
        assert (first.seed, first.audio, settings.frames, settings.language) == (7, None, None, None)
        assert (settings.width, settings.steps, str(settings.torch_dtype)) == (64, 3, "torch.bfloat16")
    """
    for task, check, more in (
        ("speech", speech, ""),
        ("image", image, "--latent seed:7 --steps 3 --dtype bf16"),
    ):
        engine = engines.write(tmp_path, check)
        run = genbench(task, *QUICK, "--engine", engine, "--model", "ours", "--samples", 1, *more.split())
        assert run.code == 0, run.said


def test_the_profiles_threshold_applies_unless_another_model_is_named(toy, tmp_path):
    (tmp_path / "own.toml").write_text('inputs = "words"\nsamples = 2\ntarget.letters.min = 99')
    arguments = ("toy", "--profile", "own.toml")
    assert toy(*arguments).result["verdict"] == "pass"
    assert toy(*arguments, wrong=2).result["verdict"] == "fail"
    assert toy(*arguments, "--model", "ours", wrong=2).result["verdict"] == "ungated"


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        ("import absent_library", "load", ("line 1", "No module named 'absent_library'")),
        ("def load(:", "load", ("SyntaxError",)),
        ("raise SystemExit(0)", "load", ("SystemExit",)),
        ("load = 3", "load", ("not a function",)),
        ("def load(settings): pass", "lode", ("no attribute 'lode'",)),
    ],
)
def test_a_file_that_does_not_import_exits_2_with_its_own_traceback(genbench, tmp_path, text, name, words):
    (tmp_path / "mine.py").write_text(text)
    run = genbench("image", *QUICK, "--engine", f"mine.py:{name}")
    assert (run.code, run.folder.exists()) == (2, False)
    assert all(word in run.said for word in words) and "user.py" not in run.said


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ("outputs = []", 1, "returned 0 outputs for 1"),
        ("outputs = [outputs[0].resize((8, 8))]", 1, "[8, 8, 3], not [64, 64, 3]"),
        ("1 / 0", 3, "ZeroDivisionError on sample"),
        ("sys.exit(0)", 3, "SystemExit on sample"),
    ],
)
def test_a_fault_names_its_sample_and_loses_nothing(genbench, tmp_path, change, code, words):
    engine = engines.write(tmp_path, f"if made == 2: {change}")
    run = genbench("image", *QUICK, "--engine", engine, "--samples", 3, "--scenario", "single-stream")
    (third,) = set(RunFolder(run.folder).run.timed) - {line["index"] for line in run.lines[:2]}
    assert run.code == code
    assert words in run.result["reasons"][0] and f"sample {third}" in run.result["reasons"][0]
    assert len(list((run.folder / "outputs").iterdir())) == 2
    assert code == 1 or "engine.py" in (run.folder / "error.log").read_text()


@pytest.mark.parametrize(
    ("task", "returned", "words"),
    [
        ("image", None, "returned NoneType"),
        ("image", [np.zeros((64, 64, 3))], "array of float64"),
        ("video", [[np.zeros((side, 8, 3), np.uint8) for side in (8, 5)]], "several shapes"),
        ("speech", [{"text": "x"}], "type dict"),
    ],
)
def test_an_output_of_the_wrong_type_is_described(task, returned, words):
    model = user.UserModel(
        family(task).settings, user.from_function(lambda settings: lambda requests: returned)
    )
    _, output = next(model.load(Placement("cpu")).run(lambda running: [Request(KITE)]))
    assert words in output.resolved().problem


def test_a_reused_buffer_and_a_generator_are_read_in_time(genbench, tmp_path):
    change = "buffer[:] = outputs[0]\noutputs = (buffer for _ in requests)"
    engine = engines.write(tmp_path, change, top="buffer = np.zeros((64, 64, 3), np.uint8)")
    run = genbench(
        "image", *QUICK, "--engine", engine, "--samples", 6, "--scenario", "offline", "--batch-size", 1
    )
    assert len({line["sha256"] for line in run.lines}) == 6


def test_the_device_is_synchronised_before_the_clock_is_read(genbench, tmp_path, monkeypatch):
    from genbench.hardware import machine
    from genbench.run import loadgen

    events, complete = [], loadgen._complete
    monkeypatch.setattr(engines, "events", events, raising=False)
    monkeypatch.setattr(machine, "synchronise", lambda device: events.append("synchronised"))
    monkeypatch.setattr(loadgen, "_complete", lambda *given: (events.append("clock"), complete(*given))[1])
    engine = engines.write(tmp_path, "engines.events.append('returned')")
    genbench("image", *QUICK, "--engine", engine, "--samples", 1)
    assert events[-3:] == ["returned", "synchronised", "clock"]


def test_no_command_imports_an_engine_that_only_the_run_folder_names(genbench, tmp_path):
    top = f"open({str(tmp_path / 'imported')!r}, 'w').close()"
    engine = engines.write(tmp_path, "assert made < 2 or not os.path.exists('broken')", top=top)
    (tmp_path / "broken").touch()
    run = genbench("image", "--profile", "mini", "--engine", engine, "--samples", 4)
    assert run.code == 3 and f"--engine {engine}" in run.out
    for name in ("broken", "imported"):
        (tmp_path / name).unlink()
    refused = genbench("resume", run.folder)
    assert (refused.code, "--engine" in refused.said, (tmp_path / "imported").exists()) == (2, True, False)
    edited = genbench("resume", run.folder, "--engine", engines.write(tmp_path, name="other"))
    assert (edited.code, "sha256" in edited.said) == (2, True)
    moved = shutil.move(tmp_path / "engine.py", tmp_path / "moved.py")
    assert genbench("resume", run.folder, "--engine", f"{moved}:load").code == 0
    shutil.move(moved, tmp_path / "engine.py")
    (tmp_path / "imported").unlink()
    codes = [genbench(command, run.folder).code for command in ("verify", "compare", "score", "audit")]
    assert (codes, (tmp_path / "imported").exists()) == ([0, 0, 0, 2], False)


@pytest.mark.parametrize(
    ("use", "read"),
    [
        (repr, set()),
        (lambda settings: settings.steps, {"steps"}),
        (dataclasses.asdict, set(EngineSettings.__dataclass_fields__)),
        (lambda settings: EngineSettings(**vars(settings)), set(EngineSettings.__dataclass_fields__)),
        (
            lambda settings: pickle.loads(pickle.dumps(settings)).steps,
            set(EngineSettings.__dataclass_fields__),
        ),
    ],
)
def test_what_counts_as_reading_a_setting(use, read):
    use(watched(EngineSettings(model=None, device="cpu", dtype="fp32", batch_size=1), seen := set()))
    assert seen == read


def test_only_the_settings_that_it_read_or_that_were_stated_are_known(genbench, tmp_path):
    def run(change, *more):
        ended = genbench("image", *asked.split(), "--engine", engines.write(tmp_path, change), *more)
        folder = RunFolder(ended.folder)
        stated = {text.partition(":")[0] for text in ended.result["deviations"]}
        return ended, changes.unknown_settings(folder.run, folder.history()), stated

    (tmp_path / "one.txt").write_text("a kite")
    asked = "--profile qwen-image --mode performance --prompts one.txt --width 64 --height 64"
    settings = {"steps", "guidance", "negative_prompt"}
    deaf, unknown, stated = run("print(settings)")
    assert (unknown, stated & {"width", *settings}) == (["steps", "guidance"], {"width"})
    assert "steps 50" not in deaf.said + (deaf.folder / "report.html").read_text()
    assert {"dtype", *settings} <= set(deaf.result["setup"]["unknown_settings"])

    told, unknown, stated = run("settings.guidance, first.negative_prompt", "--steps", 3)
    assert (unknown, settings <= stated, "steps 3" in told.said) == ([], True, True)
    differing = changes.between(RunFolder(deaf.folder), RunFolder(told.folder))
    assert [one.name for one in differing] == ["engine sha256"]


LAZY_ENGINE = """
import importlib
from tests.systems.ranks.engine import load as plain
import our_top

def load(settings):
    from our_kit import loaded
    reverse = plain(settings)

    def generate(requests):
        importlib.import_module("our_lazy_one")
        settings.dtype
        return reverse(requests)

    return generate
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_what_it_imports_is_recorded_and_compared_and_resume_refuses_a_change(
    toy, tmp_path, monkeypatch, workers
):
    def install(version):
        (site / "theirs-1.dist-info/METADATA").write_text(f"Name: theirs\nVersion: {version}\n")

    for folder in (site := tmp_path / "site-packages", site / "theirs-1.dist-info", tmp_path / "our_kit"):
        folder.mkdir()
    own = {
        "our_top.py": "",
        "our_kit/__init__.py": "",
        "our_kit/loaded.py": "",
        "our_lazy_one.py": "import theirs",
    }
    for name, text in (
        own | {"mine.py": LAZY_ENGINE, "unused.py": "", "site-packages/theirs.py": ""}
    ).items():
        (tmp_path / name).write_text(text)
    install("1.0")
    monkeypatch.syspath_prepend(site)
    asked = ("toy", "--engine", "mine.py:load", "--samples", 4, "--scenario", "offline", "--workers", workers)
    try:
        first = toy(*asked)
        used = RunFolder(first.folder).history().engine
        assert {name for name in used.files if not name.startswith("tests/")} == own.keys(), first.said
        assert (used.packages["theirs"], "dtype" in used.read) == ("1.0", True)
        assert toy("resume", first.folder, "--engine", "mine.py:load").code == 0

        (tmp_path / "our_lazy_one.py").write_text("import theirs  # and slower")
        install("2.0")
        refused = toy("resume", first.folder, "--engine", "mine.py:load")
        assert (refused.code, "our_lazy_one.py" in refused.said, "theirs was 1.0" in refused.said) == (
            2,
            True,
            True,
        )
        if workers == 1:
            differing = toy(*asked, "--baseline", first.folder).result["baseline"]["changes"]
            assert [one["name"] for one in differing] == ["our_lazy_one.py sha256", "theirs"]
    finally:
        for name in ("our_top", "our_kit", "our_kit.loaded", "our_lazy_one", "theirs"):
            sys.modules.pop(name, None)


def test_watching_a_chunk_lists_no_modules_unless_it_imported_one(monkeypatch):
    """Otherwise a streaming engine would be slower in the probes for a cache than when it is timed."""
    listings = []

    class Modules(dict):
        def __iter__(self):
            listings.append(len(self))
            return super().__iter__()

    monkeypatch.setattr(user_imports, "sys", SimpleNamespace(modules=(modules := Modules(early=None))))
    monkeypatch.setitem(user_imports._LOADED, "ours", loaded := set())
    imports = user_imports.Imports("ours")
    for chunk in range(10):
        with imports.watching():
            if chunk == 5:
                modules["lazy"] = None
    assert (listings, loaded) == ([1, 2], {"lazy"})


@pytest.mark.slow
def test_workers_and_sweeps(genbench, tmp_path):
    engine = engines.write(tmp_path, "open(f'pid-{os.getpid()}', 'w').close(); time.sleep(0.05)")
    run = genbench("speech", "--profile", "mini", "--engine", engine, "--workers", 2)
    assert (run.result["verdict"], len(list(tmp_path.glob("pid-*")))) == ("pass", 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        arguments = ("--samples", 40, "--scenario", "offline", "--sweep", "batch-size=1,4", "--json")
        swept = genbench("image", "--profile", "mini", "--engine", engine, *arguments)
    results = [point["result"] for point in json.loads(swept.out)["points"]]
    # Scoring models with random weights cannot vouch for a user's engine.
    assert [(one["verdict"], bool(one["baseline"])) for one in results] == [("ungated", True)] * 2


@pytest.mark.parametrize(("task", "architecture"), [("image", "sdxl-mini"), ("video", "wan-mini")])
def test_the_diffusers_examples(genbench, task, architecture):
    model, engine = random_weights.build(architecture), f"{EXAMPLES / task}.py:load"
    run = genbench(task, *QUICK, "--engine", engine, "--model", model, "--samples", 2, "--steps", 2)
    assert run.code == 0, run.said
    assert len({line["sha256"] for line in run.lines}) == 2


def test_the_speech_example():
    sample = datasets.load("mini-speech").samples[0]
    settings = EngineSettings(
        model="openai/whisper-tiny", device="cpu", dtype="fp32", batch_size=1, language="en"
    )
    generate = user.from_name(f"{EXAMPLES / 'speech.py'}:load").load(settings)
    (text,) = generate([EngineRequest(index=0, audio=audio.read_clip(sample))])
    assert text.lower().split()[:2] == sample.reference["text"].lower().split()[:2]
