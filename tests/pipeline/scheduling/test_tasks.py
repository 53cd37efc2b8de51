"""Any task may be lost at any point, and be done again."""

import copy
import itertools
import os

import pytest

import gearsweep
from gearsweep.scheduling import scheduler
from gearsweep_workers.contract.faults import Lost
from gearsweep_workers.convert import checking
from gearsweep_workers.jobs.worker import InProcess, Worker
from support.engines import ThisProcess
from support.zoos import contents, make_zoo


class Killed(BaseException):
    pass


class Losing(ThisProcess):
    """Shares all that it can. It loses one task just after a rename, or once it is done."""

    cores = 2

    def __init__(self, moment):
        self.moments, self.is_working = itertools.count(moment, -1), False

    def tick(self):
        if self.is_working and next(self.moments) == 0:
            raise Killed

    def exchange(self, context, shards):
        return {shard.number: [self.run(context, t) for t in shard.tasks] for shard in shards}

    def run(self, context, task):
        self.is_working = True
        try:
            result = Worker(context, InProcess(), "test").run(copy.deepcopy(task))
            self.tick()
        except Killed:
            result = Lost("it was killed")
        self.is_working = False
        return result


@pytest.mark.parametrize("compiler", [None, {"command": ["cp", "{gear}", "result"]}], ids=str)
def test_a_task_that_is_lost_at_any_rename_leaves_the_same_files(compiler, tmp_path, monkeypatch):
    def renaming(*arguments, real=os.replace):
        real(*arguments)
        engine.tick()

    def sweep(name):
        options = {"dim": {"batch": [1, 2, 3]}, "merge": True, "compile": compiler}
        assert gearsweep.run(zoo, out=tmp_path / name, **options).ok, name
        return contents(tmp_path / name)[1:]

    zoo, engine = make_zoo(tmp_path / "zoo", "a.onnx"), Losing(-1)
    monkeypatch.setattr(scheduler, "LocalPool", lambda *_, **__: engine)
    monkeypatch.setattr(checking, "_SECONDS_WORTH_SHARING", 0)
    monkeypatch.setattr(os, "replace", renaming)
    calm, moments = sweep("calm"), -1 - next(engine.moments)
    assert moments > 10
    for moment in range(moments):
        engine = Losing(moment)
        assert sweep(str(moment)) == calm, moment
