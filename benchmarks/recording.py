"""Records of what a job asks of its devices."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import jax
import numpy as np

from ordjax.backend import kernel, resources
from ordjax.backend.compiled import CompiledBackend
from ordjax.backend.compiling import Program
from ordjax.backend.packing import result_template, unpack
from ordjax.backend.resident import Resident
from ordjax.estimation.ordinary import Verdict


@dataclass
class Record:
    programs: dict = field(default_factory=dict)
    """The function and the arguments' shapes of each."""
    sent: int = 0
    returned: int = 0
    evaluated_rows: int = 0
    real_rows: int = 0
    blocks: int = 1
    """The most trips of a loop over one data set's rows."""
    step_rows: int = 0
    """The rows that a Newton step evaluates at a time."""

    def add_searches(self, config, sizes, iterations):
        """Of one device's call, as `searches.search_each` runs it."""
        blocks = -(-sizes // config.block)
        self.step_rows = max(self.step_rows, config.width * config.block)
        self.real_rows += sizes @ iterations
        self.blocks = max(self.blocks, blocks.max(initial=0))
        for done in range(iterations.max(initial=0)):
            running = blocks[iterations > done]
            longest = np.maximum.reduceat(running, np.arange(0, len(running), config.width))
            self.evaluated_rows += longest.sum() * config.width * config.block


def _around(owner, name, wrapper):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments: wrapper(original, *arguments))


@contextmanager
def as_on_an_accelerator(memory, devices):
    """Plan as if these CPU devices, which are not the host's first, were accelerators."""
    record = Record()

    def program(call, self, *arguments):
        if jax.config.jax_default_device == devices[0] or self.devices:
            leaves = jax.tree.leaves(arguments)
            record.sent += sum(a.nbytes for a in leaves if not isinstance(a, jax.Array))
            shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
            record.programs[id(self), str(jax.tree.leaves(shapes))] = self.function, shapes
        return call(self, *arguments)

    def put(call, array, axis, to):
        record.sent += array.nbytes * (to[0] in devices)
        return call(array, axis, to)

    def fetch(call, array, source):
        record.returned += array.nbytes * (source[0] in devices)
        return call(array, source)

    def batch(call, self, rows, arrays):
        results, model = call(self, rows, arrays), self.likelihood
        if not self._plan.on_cpu:
            ends = unpack(results, result_template(model.size, model.band, model.parts)).endpoint
            directories = arrays[1].reshape(len(results), -1, 4)
            for directory, iterations in zip(directories, ends.iterations, strict=True):
                count = directory[-1, 0]
                record.add_searches(self._plan.config, directory[:count, 3], iterations[:count])
        return results

    def replicates(call, self, function, drawn, *rest):
        summary, *verdict = call(self, function, drawn, *rest)
        for iterations in np.array_split(Verdict(*verdict).iterations, len(devices)):
            record.add_searches(self.plan.config, np.full(len(iterations), drawn.size), iterations)
        return summary, *verdict

    patches = [
        mock.patch.object(resources, "are_cpus", lambda chosen: chosen[0] not in devices),
        mock.patch.object(resources, "device_memory", lambda _: memory),
        _around(Program, "__call__", program),
        _around(kernel, "put", put),
        _around(kernel, "fetch", fetch),
        _around(CompiledBackend, "_call", batch),
        _around(Resident, "call", replicates),
        resources.using(devices),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield record


def host_share(call):
    """Of a warm call's CPU time on one thread: the share outside compiled programs."""
    inside = []

    def timed(program, *arguments):
        start = time.process_time()
        result = jax.block_until_ready(program(*arguments))
        inside.append(time.process_time() - start)
        return result

    with resources.using([resources.host()], threads=1), resources.one_blas_thread():
        call()
        with _around(Program, "__call__", timed):
            start = time.process_time()
            call()
            return 1 - sum(inside) / (time.process_time() - start)


def searching_seconds(call):
    """The time of a single fit's search, once its rows are on the device."""
    spent = []

    def timed(maximise, self, *arguments):
        jax.block_until_ready([each.rows for each in self._buffers])
        start = time.perf_counter()
        result = maximise(self, *arguments)
        spent.append(time.perf_counter() - start)
        return result

    with _around(CompiledBackend, "maximise", timed):
        call()
    return sum(spent)
