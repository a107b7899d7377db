"""The self-test at its full size on the simulated gfx1151, with shapes only. It prints its page, and its paper time."""

import time

import simulated_gpu
from simulated_gpu import GB

from rocm_ninodes.device.trials import on_trial
from rocm_ninodes.selftest import session, worker
from rocm_ninodes.selftest.markdown import as_markdown
from rocm_ninodes.selftest.rig import Rig


def full_size(wanted=lambda name: True):
    """The verdicts, and their seconds. The checks of small inputs need real values, so they come first and compute."""
    verdicts, started = {}, time.perf_counter()
    small = {check.name for check in worker.paths.checks()}
    with on_trial("cuda:0") as device:
        judge = worker.Judge(Rig(device, "full"))
        for name in (check.name for check in worker.all_checks()):
            if name == worker.DEVICE or name.startswith(("rate", "bandwidth")) or wanted(name):
                with simulated_gpu.switched(shapes_only=name not in small, memory=128 * GB):
                    verdicts[name] = judge(name, verdicts)
    return verdicts, time.perf_counter() - started


if __name__ == "__main__":
    checks, seconds = full_size()
    print(
        as_markdown(session.report_of(checks, "auto", seconds)), f"On paper the checks take {seconds:.0f} s.", sep="\n"
    )
