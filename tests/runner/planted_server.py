"""`greenroom`, with the fault that PLANTED names in its workers' Triton kernels or graphs."""

import os

from greenroom.cli import pool
from greenroom.cli.main import main


class Recorder:
    def rehearse(self, step):
        step()

    def record(self, step):
        return step


class FailingRecorder(Recorder):
    """Its first capture succeeds, so that a graph which was already made must be given up too."""

    captures = 0

    def record(self, step):
        self.captures += 1
        if self.captures > 1:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSearch for it")
        return step


class StaleRecorder(Recorder):
    """Its graphs never see their new inputs."""

    def record(self, step):
        result = step()
        return lambda: result


def spoil(module, name):
    """The function's result gets its last two columns the wrong way round."""
    right = getattr(module, name)

    def wrong(*arguments):
        result = right(*arguments)
        result[:, -2:] = result[:, -2:].flip(1)
        return result

    setattr(module, name, wrong)


def worker(context, **arguments):
    from greenroom.actors.worker import Worker
    from greenroom.kernels.gpu import attention, graphs, matmul

    match os.environ["PLANTED"]:
        case "wrong product":
            spoil(matmul, "multiply")
        case "wrong attention":
            spoil(attention, "attend")
        case "failed capture":
            graphs.graphs_on = lambda device: graphs.Graphs(FailingRecorder())
        case "stale graph":
            graphs.graphs_on = lambda device: graphs.Graphs(StaleRecorder())
        case "failed capture on one shard":
            recorder = FailingRecorder() if arguments["seat"].shard else Recorder()
            graphs.graphs_on = lambda device: graphs.Graphs(recorder)
    return Worker(context, **arguments)


if __name__ == "__main__":
    pool.ENTRIES["worker"] = "tests.runner.planted_server:worker"
    main()
