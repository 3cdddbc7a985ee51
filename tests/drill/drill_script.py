"""A user's trainer: SGD with momentum. Its first argument is the root, and its second a flaw."""

import os
import sys
import time

import numpy as np
from drill_rig import late_step_seconds

import ckpt

root, flaw = [*sys.argv[1:], None][:2]

state = {"weights": np.zeros(512), "momentum": np.zeros(512)}
if flaw == "unseeded":
    state["noise"] = np.zeros(1)

with ckpt.Checkpointer(root, keep=2) as cp:
    done = None if flaw == "afresh" else cp.restore(state)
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
        cp.save(step, state).wait("memory")
