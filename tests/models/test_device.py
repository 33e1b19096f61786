"""The engines on a real accelerator. `genbench doctor --full` covers every optimisation."""

import pytest

pytestmark = pytest.mark.device


@pytest.mark.parametrize("engine", ["reference", "fast"])
@pytest.mark.parametrize("task", ["video", "image"])
def test_the_pixels_are_those_of_the_stock_pipeline_on_the_cpu(genbench, plain_profile, task, engine):
    run = genbench(task, "--profile", plain_profile, "--engine", engine, "--dtype", "fp32", "--samples", 2)
    assert (run.code, run.result["verdict"]) == (0, "pass"), run.said


@pytest.mark.parametrize("engine", ["reference", "fast"])
def test_the_transcripts_meet_the_shipped_baseline(genbench, engine):
    run = genbench("speech", "--profile", "mini", "--engine", engine)
    assert (run.code, run.result["verdict"]) == (0, "pass"), run.said
