"""Energy from the accelerators' and the CPU's own counters, through zeus.

Every call into a driver is made in a daemon thread, so one that fails or hangs costs its own figure and no more.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from genbench import threads
from genbench.records import Energy

log = logging.getLogger(__name__)

# The second is where zeus has a container mount the host's, which Docker hides.
RAPL_FOLDERS = (Path("/sys/class/powercap/intel-rapl"), Path("/zeus_sys/class/powercap/intel-rapl"))
POLL_S = 5.0
OPEN_WAIT_S = 20.0
READ_WAIT_S = 1.0
MIN_S = 1.0  # a GPU's counter moves only about ten times a second
AMD_CHECK_S = 0.5
MAX_ACCELERATOR_W = 5000  # a counter that implies more has jumped
MAX_CPU_W = 1000


class Unusable(Exception):
    """Why there is no figure from a counter."""


@dataclass(frozen=True)
class Counter:
    name: str
    part: str  # the hardware that it covers; counters of one part are the same counter
    joules: Callable[[], float]
    max_watts: float = MAX_ACCELERATOR_W
    range_j: float | None = None  # at which it wraps to zero


class Tally:
    """What one counter gains, followed through any number of wrap-arounds."""

    def __init__(self, counter: Counter) -> None:
        self.counter, self.joules = counter, 0.0
        self.last, self.read_at = counter.joules(), time.monotonic()

    def add(self, reading: float) -> None:
        counter, now = self.counter, time.monotonic()
        max_gain = counter.max_watts * max(now - self.read_at, MIN_S)
        gain = reading - self.last
        if counter.range_j:
            if max_gain >= counter.range_j:
                raise Unusable("its counter went unread for long enough to wrap unseen")
            gain %= counter.range_j
        if not 0 <= gain <= max_gain:
            raise Unusable("its counter was reset during the run")
        self.joules, self.last, self.read_at = self.joules + gain, reading, now


class Meter:
    """Counts from `start` to `stop`, any number of times. `devices` are torch's names."""

    def __init__(self, devices: Sequence[str], cpu: bool = True) -> None:
        self._counters: dict[str, Counter] = {}
        self._absent: dict[str, str] = {}  # name -> why
        self._following: dict[Counter, Future[float]] = {}
        self._stopping = threading.Event()
        self._began = 0.0
        openers: dict[str, Callable[[], list[Counter]]] = {}
        for device in devices:
            if device.startswith("cuda"):
                openers[device] = partial(_accelerator, device)
            elif device != "cpu":
                self._absent[device] = "genbench reads no counter of its kind"
        if cpu and (folder := next((folder for folder in RAPL_FOLDERS if _exists(folder)), None)):
            openers["the CPU"] = partial(_processors, folder)
        if not openers:
            return
        if not find_spec("zeus"):
            log.info(
                "Energy is not measured. To read this machine's counters: pip install 'genbench[energy]'"
            )
            return
        failed = {}
        for name, opener in openers.items():
            try:
                for counter in threads.start(opener).result(OPEN_WAIT_S):
                    self._counters.setdefault(counter.part, counter)
            except Exception as error:
                failed[name] = _why(error)
        self._absent |= failed
        _tell(failed)

    def start(self) -> None:
        self._stopping.set()  # ends the threads of a timing that was never stopped
        self._stopping, self._following = threading.Event(), {}
        firsts = {counter: threads.start(partial(Tally, counter)) for counter in self._counters.values()}
        wait(firsts.values(), READ_WAIT_S)
        self._began = time.monotonic()
        for counter, first in firsts.items():
            in_time = first if first.done() else Future[Tally]()
            self._following[counter] = threads.start(partial(_follow, in_time, self._stopping))

    def stop(self) -> Energy | None:
        following, self._following = self._following, {}
        seconds = time.monotonic() - self._began
        self._stopping.set()
        wait(following.values(), READ_WAIT_S)
        if following and seconds < MIN_S:
            log.info(
                "Energy is not measured: the timing was too short for the counters. Time more --samples."
            )
            return None
        joules, failed = {}, {}
        for counter, future in following.items():
            try:
                joules[counter] = future.result(0)
            except Exception as error:
                failed[counter.name] = _why(error)
        _tell(failed)
        if not joules:
            return None
        parts, left_out = ", ".join(counter.part for counter in joules), ", ".join(self._absent | failed)
        return Energy(
            joules=sum(joules.values()),
            seconds=seconds,
            scope=f"{parts} only; not {f'{left_out} or ' if left_out else ''}the rest of the system",
            sources={counter.name: amount for counter, amount in joules.items()},
        )


def _follow(first: "Future[Tally]", stopping: threading.Event) -> float:
    tally = first.result(0)
    while not stopping.wait(POLL_S):
        try:
            reading = tally.counter.joules()
        except Exception:  # the next reading makes up for it
            continue
        tally.add(reading)
    tally.add(tally.counter.joules())
    if not tally.joules:
        raise Unusable("its counter did not move")
    return tally.joules


def _why(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "its driver did not answer"
    return " ".join(str(error).split()) or type(error).__name__


def _tell(failed: dict[str, str]) -> None:
    if failed:
        log.info("Energy leaves out %s.", "; ".join(f"{name} ({why})" for name, why in failed.items()))


def _exists(folder: Path) -> bool:
    with suppress(OSError):
        return any(folder.glob("intel-rapl:*"))
    return False


def _accelerator(device: str) -> list[Counter]:
    """Found by identity, not by number: torch, NVML and AMD SMI each have their own order, and their own masks."""
    import torch

    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}"  # type: ignore[attr-defined,unused-ignore]
        return [_amd(device, address)]
    return [_nvidia(device, f"GPU-{card.uuid}")]


def _nvidia(device: str, uuid: str) -> Counter:
    import pynvml
    from zeus.device.gpu.nvidia import NVIDIAGPU, nvml_is_available

    if not nvml_is_available():
        raise Unusable("NVML cannot be loaded: in a container, add the driver capability `utility`")
    try:
        index = pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError as error:
        raise Unusable(f"NVML says {error}; a MIG slice has no counter, so use a whole GPU") from None
    gpu = NVIDIAGPU(index)
    if not gpu.supports_get_total_energy_consumption():
        raise Unusable("GPUs before Volta have no counter")
    gpu.get_total_energy_consumption()
    return Counter(
        device, f"GPU {index} ({gpu.get_name()})", lambda: gpu.get_total_energy_consumption() / 1e3
    )


def _amd(device: str, address: str) -> Counter:
    from zeus.device.gpu.amd import AMDGPU, amdsmi, amdsmi_is_available

    if not amdsmi_is_available():
        raise Unusable("AMD SMI cannot be loaded: install the amdsmi that matches ROCm, and set ROCM_PATH")
    handles = amdsmi.amdsmi_get_processor_handles()
    # The partitions of one card differ only in their PCI function, and share the first one's counter.
    matches = [handle for handle in handles if amdsmi.amdsmi_get_gpu_device_bdf(handle).startswith(address)]
    if not matches:
        raise Unusable(f"AMD SMI lists no GPU at {address}")
    gpu = AMDGPU(amdsmi.amdsmi_get_gpu_enumeration_info(matches[0])["hip_id"])
    power = amdsmi.amdsmi_get_power_info(gpu.handle)
    readings = (power.get("average_socket_power"), power.get("current_socket_power"))
    watts = next((value for value in readings if isinstance(value, int) and value), 0)  # else "N/A"
    counter = Counter(
        device,
        f"GPU {address} ({gpu.get_name()}{', both dies' if 'MI250' in gpu.get_name() else ''})",
        lambda: gpu.get_total_energy_consumption() / 1e3,
    )
    before = counter.joules()
    time.sleep(AMD_CHECK_S)
    if not watts / 10 < (counter.joules() - before) / AMD_CHECK_S < watts * 10:  # some cards' are far out
        raise Unusable("its counter is idle, or disagrees with its power reading")
    return counter


def _processors(folder: Path) -> list[Counter]:
    """zeus finds the zones. Its own reader starts a process for each, and can see a wrap a second late."""
    from zeus.device.cpu.common import ZeusCPUNoPermissionError
    from zeus.device.cpu.rapl import RAPLCPU

    counters = []
    for zone in sorted(folder.glob("intel-rapl:*")):
        try:
            cpu = RAPLCPU(int(zone.name.partition(":")[2]), str(folder))
        except ZeusCPUNoPermissionError:
            raise Unusable(f"only root may read it: run as root, or allow reading {zone}/energy_uj") from None
        package = cpu.rapl_file.name
        if not package.startswith("package"):  # psys, the whole platform, would count them twice
            continue
        for name, file in ((f"CPU {package}", cpu.rapl_file), (f"DRAM of {package}", cpu.dram)):
            if file:
                read = partial(_microjoules_file, Path(file.energy_uj_path))
                counters.append(Counter(name, name, read, MAX_CPU_W, file.max_energy_range_uj / 1e6))
    return counters


def _microjoules_file(path: Path) -> float:
    return int(path.read_text()) / 1e6
