"""Fetches all that a profile's runs would, without running anything."""

from genbench import machine
from genbench.names import Dtype, WorkloadName
from genbench.options import Options
from genbench.records import AssetRecord, Judging
from genbench.run import fit, plan, resolve


def fetch(
    name: WorkloadName, wanted: str, model: str | None, dtype: Dtype | None, inputs: str | None, scorer: str
) -> dict[str, AssetRecord]:
    here = machine.describe()
    device = machine.choose_device(None, here)
    profile = fit.choose_profile(name, wanted, here, device)
    # What is fetched is often for another machine, so the dtype is an accelerator's whatever this one has.
    settings = resolve.settings(profile, Options(model=model, dtype=dtype or profile.dtype), device)
    workload = plan.create_workload(settings, profile)
    fit.check_disks([plan.room_for_model(workload, profile)])
    found = workload.inputs(inputs or profile.inputs)
    records = dict(found.assets)
    for checker in workload.checkers(Judging(judges=profile.judges, scorer=scorer)):
        records |= checker.prepare(found.samples)
    return records | workload.prepare()
