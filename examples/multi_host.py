"""Four hosts on one machine: train, save the loader's state, evaluate, and resume on three hosts.

    python examples/multi_host.py

Each host is a real `jax.distributed` process with two CPU devices. `host` is what a cluster would run.
"""

import json
import multiprocessing
import socket
import tempfile
from itertools import islice
from multiprocessing.connection import wait
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import meshfeed as mf


def wanted(rows):
    return rows["id"] % 3 > 0


def host(folder):
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), P("data"))
    say = print if jax.process_index() == 0 else lambda *_: None
    # Every host builds the same pipeline, with the global batch size.
    rows = mf.source({"id": np.arange(20_000)})
    train = rows.shuffle(seed=0).repeat().filter_columns(wanted).batch(48, feeds=12)
    total = jax.jit(lambda array: array.sum())  # stands for a training step: it needs every host's rows

    with iter(mf.Loader(train, sharding)) as batches:
        if (saved := folder / "loader.json").exists():
            batches.set_state(json.loads(saved.read_text()))
        for step, batch in enumerate(islice(batches, 4), batches.get_state()["step"] + 1):
            say(f"{jax.process_count()} hosts, step {step}: the ids sum to {total(batch['id'])}")
            if step == 2:
                state = batches.get_state(all_hosts=True)  # every host makes this call
                if jax.process_index() == 0:
                    saved.write_text(json.dumps(state))

    evaluation = mf.Loader(rows.filter_columns(wanted).batch(4800, pad=True, feeds=12), sharding)
    count = sum(int(total(batch["row_mask"])) for batch in evaluation)
    say(f"{jax.process_count()} hosts evaluated {count} rows")


def join_and_run(address, count, index, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # On a TPU pod or under Slurm, `jax.distributed.initialize()` needs no arguments.
    jax.distributed.initialize(
        address, count, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    host(folder)
    jax.distributed.shutdown()


def launch(count, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    running = [spawn.Process(target=join_and_run, args=(address, count, i, folder)) for i in range(count)]
    for process in running:
        process.start()
    while running:
        wait([process.sentinel for process in running])
        codes = [process.exitcode for process in running]
        running = [process for process, code in zip(running, codes, strict=True) if code is None]
        if any(codes):
            for process in running:
                process.kill()
            raise SystemExit("A host failed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        launch(4, Path(scratch))
        launch(3, Path(scratch))
