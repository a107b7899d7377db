"""Prints, for a few runs, the process's own high-water mark as a share of the plan. It needs Linux."""

import json
import sys

from places import ROOT

sys.path.append(str(ROOT))
from plain_vaes import CPU, PlainKL, PlainWan, hardware, job_for, noise

from rocm_ninodes.bench.gauges import measure_exactly, unfolding
from rocm_ninodes.policy import policy_for
from rocm_ninodes.vae.engine import run_plan
from rocm_ninodes.vae.plan import best_plan

rows = {}
for network, plain, shape in (
    ("KL decode", PlainKL(), (1, 1, 90, 90, 4)),
    ("WAN 2.1 decode", PlainWan(), (1, 5, 40, 40, 16)),
):
    plain.decode(noise(*shape[:2], 2, 2, shape[4]))
    latent, plan = noise(*shape), best_plan(job_for(network, plain.weights, shape), policy_for(hardware(), {}))
    for algorithm in ("direct", "winograd"):
        for _ in range(2):  # the first run also loads code
            with unfolding(), measure_exactly(CPU) as reading:
                run_plan(plan, plain.weights, latent, CPU, algorithm=algorithm)
        rows[f"{network}, {algorithm}"] = reading.peak_bytes / (plan.scratch_bytes + plan.output_bytes)
print(json.dumps(rows))
