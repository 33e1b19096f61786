"""--model alone picks a family and a profile."""

import json

import pytest

from genbench import models
from genbench.core.errors import InputError
from genbench.core.options import Options
from genbench.core.records import Generation
from genbench.hardware import machine
from genbench.models import profiles, random_weights
from genbench.models.base import Family
from genbench.run import model_choice


def choose(task, model, **given):
    return model_choice.choose_profile(task, Options(model=str(model), **given), machine.describe(), "cpu")


def folder(path, **files):
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path


class Novel(Family):
    @classmethod
    def recognise(cls, model, engine):
        if model.config("config.json").get("model_type") == "novel":
            changes = {"family": "novel", "generation": Generation(language="de")}
            return profiles.load("speech", "reference").model_copy(update=changes)
        return None


def test_mlperfs_families_keep_the_profile_that_auto_chooses(tmp_path):
    for task, architecture in (("video", "wan-mini"), ("image", "sdxl-mini")):
        chosen = choose(task, random_weights.build(architecture))
        # A user's model gets real scores.
        assert chosen == profiles.load(task, "mini").replace(judges="mlperf")
    whisper = folder(tmp_path, config={"model_type": "whisper"})
    assert choose("speech", whisper) == profiles.load("speech", "mini")


@pytest.mark.parametrize(("wanted", "inputs"), [("auto", "mini-speech"), ("reference", "librispeech")])
def test_a_derived_profile_has_the_models_settings_and_no_threshold(tmp_path, monkeypatch, wanted, inputs):
    monkeypatch.setitem(models.FAMILIES, "novel", f"{__name__}:Novel")
    profile = choose("speech", folder(tmp_path, config={"model_type": "novel"}), profile=wanted)
    assert (profile.family, profile.model, profile.inputs) == ("novel", str(tmp_path), inputs)
    assert (profile.generation, profile.target, profile.baseline) == (Generation(language="de"), {}, None)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"model_index": {"_class_name": "WanPipeline"}}, "Run `genbench video`"),
        ({"config": {"model_type": "whisper"}}, "Run `genbench speech`"),
        ({"config": {"model_type": "vit"}}, "is a vit model"),
        ({"modular_model_index": {}}, "modular pipeline"),
        ({"config": []}, "Cannot read"),
        ({}, "holds no model_index.json"),
    ],
)
def test_a_model_that_cannot_run_is_told_why(tmp_path, files, words):
    with pytest.raises(InputError, match=words):
        choose("image", folder(tmp_path, **files))


def test_to_a_users_engine_the_model_is_only_a_name():
    assert choose("image", "not a folder", engine="ours.py:load").name == "mini"
