import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch

from genbench.core.errors import BrokenOutput, InputError
from genbench.core.records import Generation, Sample, Scoring
from genbench.metrics import alignment
from genbench.metrics.alignment import AlignmentChecker, chance_limit
from genbench.metrics.clip import ClipChecker
from genbench.tasks import media
from tests.metrics import tiny_clip
from tests.metrics.tiny_clip import PROMPTS, picture


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_clip.build(tmp_path_factory.mktemp("tiny-clip"))


@pytest.fixture
def checker(model):
    return AlignmentChecker("mini", str(model))


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def images(folder, prompts=PROMPTS, shown=None):
    for index, prompt in enumerate(shown or prompts):
        media.write_image(folder / f"{index}.png", picture(prompt, 48, 64))
    return [
        (Sample(index=index, inputs={"prompt": prompt} if prompt else {}), folder / f"{index}.png")
        for index, prompt in enumerate(prompts)
    ]


def per_sample(checker, outputs):
    stored = json.loads(json.dumps(list(checker.measure(outputs, "cpu")), allow_nan=False))
    return checker.summarise([sample for sample, _ in outputs], dict(stored))


def scores(checker, outputs):
    return {
        name: np.divide(*np.sum(list(sample_scores.values()), 0))
        for name, sample_scores in per_sample(checker, outputs).items()
    }


def test_images_under_the_wrong_prompts_are_no_better_than_chance(checker, tmp_path):
    honest = scores(checker, images(tmp_path))
    shifted = scores(checker, images(tmp_path, shown=PROMPTS[1:] + PROMPTS[:1]))
    assert honest["prompt_match"] == 1
    assert shifted["prompt_match"] < chance_limit(len(PROMPTS))
    assert honest["alignment"] > 0.9 > 0.5 > shifted["alignment"]


def test_one_image_for_all_gets_a_half_in_any_batch(checker, tmp_path):
    outputs = images(tmp_path, PROMPTS + PROMPTS[:5], shown=PROMPTS[:1] * 17)
    assert {amount / weight for amount, weight in per_sample(checker, outputs)["prompt_match"].values()} == {
        0.5
    }


def test_a_repeated_prompt_weighs_as_much_as_any_other(checker, tmp_path):
    sample_scores = per_sample(checker, images(tmp_path, PROMPTS[:8] + PROMPTS[:1] * 3))["prompt_match"]
    assert [weight for _, weight in sample_scores.values()] == [0.25, *[1] * 7, 0.25, 0.25, 0.25]
    assert all(amount == weight for amount, weight in sample_scores.values())


def test_only_prompts_that_the_model_can_tell_apart_count_towards_the_eight(checker, tmp_path):
    assert "prompt_match" not in per_sample(checker, images(tmp_path, PROMPTS[:7] * 2))
    cut_off = ["a long preamble " * 5 + prompt for prompt in PROMPTS]
    assert list(per_sample(checker, images(tmp_path, cut_off, shown=PROMPTS))) == ["alignment"]


def test_a_video_scores_the_mean_of_frames_from_all_of_it(model, tmp_path):
    def score(*shown):
        frames = [np.roll(picture(prompt, 48, 64), time, axis=1) for prompt in shown for time in range(4)]
        media.write_video(tmp_path / "0.mp4", np.stack(frames), 16)
        checker = alignment.checker(
            Generation(frames=len(frames)), Scoring(judges="mini", alignment_model=str(model))
        )
        return scores(checker, [(Sample(index=0, inputs={"prompt": PROMPTS[0]}), tmp_path / "0.mp4")])[
            "alignment"
        ]

    right, wrong = score(PROMPTS[0]), score(PROMPTS[1])
    assert right > 0.9 > 0.5 > wrong
    assert score(*[PROMPTS[0]] * 3, PROMPTS[1]) == pytest.approx(0.75 * right + 0.25 * wrong, abs=0.03)


def test_the_default_is_the_clip_of_the_clip_score_and_random_weights_get_no_prompt_match(
    tmp_path, empty_cache
):
    checker, outputs = AlignmentChecker("mini"), images(tmp_path)
    assert (checker.identity, AlignmentChecker().identity) == (
        {"alignment": "mini"},
        {"alignment": "ViT-B-32"},
    )
    assert checker.prepare([]) == {}
    expected = scores(ClipChecker("mini"), outputs)["clip"] / 100
    assert scores(checker, outputs) == {"alignment": pytest.approx(expected, abs=5e-4)}
    assert not empty_cache.exists()


def test_a_missing_file_is_named_and_a_sample_without_a_prompt_is_left_out(checker, tmp_path):
    outputs = images(tmp_path, [PROMPTS[0], " ", None], shown=PROMPTS[:3])
    assert list(per_sample(checker, outputs)["alignment"]) == [0]
    outputs[0][1].unlink()
    result = dict(checker.measure(outputs, "cpu"))[0]
    assert isinstance(result, BrokenOutput) and "0.png is missing" in str(result)
    with pytest.raises(InputError, match="sample 0 is damaged"):
        checker.summarise([outputs[0][0]], {0: {"tokens": "", "embeddings": "abc"}})


def test_the_hash_follows_the_files(checker, model, copy):
    assert checker.identity == {"alignment": str(model)}
    assert AlignmentChecker(named=str(copy)).prepare([]) == checker.prepare([])
    (copy / "config.json").write_text((copy / "config.json").read_text().replace("quick_gelu", "gelu"))
    assert AlignmentChecker(named=str(copy)).prepare([]) != checker.prepare([])


def test_a_model_from_the_hub_is_downloaded_once(model, tmp_path, empty_cache, monkeypatch):
    snapshot, revisions = tmp_path / "models--us--clip" / "snapshots" / "abc", []

    def download(repository, revision, **options):
        revisions.append(revision)
        return shutil.copytree(model, snapshot, dirs_exist_ok=True)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    checker = AlignmentChecker(named="us/clip")
    first = checker.prepare([])
    assert scores(checker, images(tmp_path))["prompt_match"] == 1
    assert revisions == ["main"]
    (snapshot / "model.safetensors").unlink()
    assert (checker.prepare([]), revisions) == (first, ["main", "abc"])


def pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def incomplete(folder):
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del state["text_projection.weight"]
    safetensors.torch.save_file(state, folder / "model.safetensors")


def truncated(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


def with_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForZeroShotImageClassification"), "own.Own")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))


def configured(**changes):
    def spoil(folder):
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | changes)
        )

    return spoil


def test_no_kernel_is_asked_for(copy, monkeypatch):
    for name in ("kernelize", "lazy_import_flash_attention"):
        monkeypatch.setattr(
            f"transformers.modeling_utils.{name}", lambda *_, **__: pytest.fail("a kernel is asked for")
        )
    configured(attn_implementation="kernels-community/flash-attn2")(copy)
    assert AlignmentChecker(named=str(copy)).prepare([])


def without_a_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (pickled, "pickled"),
        (incomplete, "no text_projection.weight"),
        (truncated, ""),
        (with_own_code, "custom code"),
        (without_a_tokenizer, "tokenizer"),
        (configured(model_type="bert"), "it is a bert model"),
        (configured(quantization_config={"quant_method": "fp8"}), "it is quantized"),
        (shutil.rmtree, "neither a folder nor a Hub id"),
    ],
)
def test_an_unusable_model_is_refused_before_the_run(copy, spoil, reason):
    spoil(copy)
    with pytest.raises(InputError, match=rf"as the alignment model.*{reason}.*Name a"):
        AlignmentChecker(named=str(copy)).prepare([])
    assert not (copy / "ran").exists()


@pytest.mark.slow
def test_siglip_tells_the_colours_apart(tmp_path):
    checker = AlignmentChecker("mini", "google/siglip-base-patch16-224")
    checker.prepare([])
    honest = scores(checker, images(tmp_path))
    shifted = scores(checker, images(tmp_path, shown=PROMPTS[5:] + PROMPTS[:5]))
    print(f"\nin order {honest}, shifted {shifted}")
    assert honest["prompt_match"] > chance_limit(len(PROMPTS)) > shifted["prompt_match"]
