"""A rank that can stop in the middle of a copy, fork, change its size and save in a tight loop."""

import ctypes
import itertools
import mmap
import os
import signal
import socket
import sys
import time

import cluster_trainer
import fault_trainer
import numpy as np
from fault_trainer import native

import ckpt


class Trainer(cluster_trainer.Trainer):
    def resize(self, rows):
        self.rows = rows
        self.share = [rows * rank // self.world_size for rank in (self.rank, self.rank + 1)]
        self.state = self.state_for(0)

    def save_all(self, steps, wait=None, **options):
        """Gives what the waits returned."""
        reached = []
        for step in steps:
            self.save(step, **options)
            if wait:
                reached.append(self.wait(step, wait))
        return reached

    def save_burst(self, steps, **options):
        """Any of them may find no slot in time and be skipped, except the last."""
        self.save_all(steps[:-1], **options)
        self.save(steps[-1], require="memory", **options)

    def save_fast(self, steps):
        """Does nothing between saves, so all have the tag of the state as it is."""
        for step in steps:
            self.cp.save(step, self.state)

    def save_abreast(self, board):
        """Likewise for ever. As collectives would, it keeps a rank from leaving the others ever
        further behind, which would put each commit off for longer than the last."""
        reached = np.memmap(board, np.int64)
        for first in itertools.count(0, 100):
            reached[self.rank] = first
            while first > reached.min() + 100:
                time.sleep(0.001)
            self.save_fast(range(first, first + 100))

    def _protect_a_page(self, protection):
        tensor = self.state["w"].tensor
        page = (tensor.ctypes.data + tensor.nbytes * 3 // 4) & -mmap.PAGESIZE
        assert native.mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, protection) == 0

    def save_half(self, step):
        """The copy meets a page that it cannot read, and naps there until `finish_copy`."""
        self.state = self.state_for(step)
        self._protect_a_page(0)
        native.signal(signal.SIGSEGV, native.usleep)
        self.tickets[step] = self.cp.save(step, self.state, lazy=True)

    def finish_copy(self):
        self._protect_a_page(mmap.PROT_READ | mmap.PROT_WRITE)
        self.cp.fence()

    def fork_worker(self):
        """As a data loader does. It lives until the job is released, and gives its id."""
        if child := os.fork():
            return child
        try:
            fault_trainer.wait_until((self.scratch / "release").exists, "the release")
        finally:
            os._exit(0)

    def save_until_told(self, step):
        """Saves that step to memory, again and again, and gives the error that this meets."""

        def failure():
            try:
                self.commit(step, "memory")
            except ckpt.Error as error:
                told.append(str(error))
            return told

        told = []
        fault_trainer.wait_until(failure, "an error")
        return told[0]


if __name__ == "__main__":
    fault_trainer.serve(socket.socket(fileno=int(sys.argv[1])), Trainer)
