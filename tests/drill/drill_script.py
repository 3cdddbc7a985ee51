"""A user's trainer: SGD with momentum. Its first argument is the root, and its second a flaw."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from drill_rig import late_step_seconds

import ckpt

GOING_BACK = ("goes back", "warned", "warned, but too far back")  # to step 1, once killed
root, flaw = [*sys.argv[1:], None][:2]

state = {"weights": np.zeros(512), "momentum": np.zeros(512)}
if flaw == "unseeded":
    state["noise"] = np.zeros(1)

with ckpt.Checkpointer(root, keep=2) as cp:
    journal = Path(os.environ["CKPT_DRILL_JOURNAL"])
    goes_back = flaw in GOING_BACK and journal.name == "restores-1"
    if goes_back and flaw != "goes back":
        journal.write_text("1 3 1\n")  # as the library does after a loss: step, level, warned
    done = None if flaw == "afresh" else cp.restore(state, step=1 if goes_back else None)
    if flaw == "forgetful":
        state["momentum"][:] = 0
    for step in range((done or 0) + 1, 101):
        if done is None and step > 50:
            time.sleep(late_step_seconds())
        gradient = state["weights"] - np.random.default_rng(step).normal(size=512)
        cp.fence()
        state["momentum"][:] = 0.99 * state["momentum"] + gradient
        state["weights"] -= 0.01 * state["momentum"]
        if flaw == "unseeded":
            state["noise"][0] = os.getpid()
        if flaw not in GOING_BACK or step == 100:
            cp.save(step, state).wait("memory")
        elif step == 1 or (step == 2 and flaw == "warned, but too far back"):
            cp.save(step, state).wait("store")
        else:
            cp.save(step, state, level="memory").wait("memory")
