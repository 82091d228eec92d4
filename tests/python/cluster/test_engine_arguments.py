"""What needs no cluster."""

import pickle

import pytest

import ringfeed
from helpers.loaders import Shards
from helpers.processes import run, script


def test_arguments_that_cannot_work_are_refused_with_the_reason():
    for make, reason in [
        (lambda: ringfeed.DataLoader(Shards([1]), num_workers=1, engine="ray"), "position of its own"),
        (lambda: ringfeed.DataLoader(range(4), engine="ray"), "needs num_workers"),
        (lambda: ringfeed.DataLoader(range(4), num_workers=1, engine="dask"), "engine should be"),
        (lambda: ringfeed.Pool(engine=None), "engine should be"),
        (lambda: ringfeed.ray.Engine(num_cpus=0), "more than 0 of some resource"),
        (lambda: ringfeed.ray.Engine(num_gpus=-1), "less of none"),
        (lambda: ringfeed.ray.Engine(resources={"CPU": 2}), "num_cpus"),
    ]:
        with pytest.raises(ValueError, match=reason):
            make()


def test_a_program_is_told_how_to_install_ray_and_how_to_join_a_cluster():
    program = """
        import pytest
        sys.modules["torch"] = sys.modules["ray"] = None
        with pytest.raises(ImportError, match=r'pip install "ringfeed.ray."'):
            ringfeed.Pool(engine="ray")
        del sys.modules["ray"], sys.modules["torch"]
        with pytest.raises(RuntimeError, match=r'ray.init.address="auto".'):
            ringfeed.Pool(2, engine="ray")
        loader = ringfeed.DataLoader(range(4), num_workers=1, engine="ray")
        with pytest.raises(RuntimeError, match=r'ray.init.address="auto".'):
            iter(loader)
        assert not descendants(os.getpid())
    """
    run(script(program, with_torch=False))


def test_a_pickled_loader_keeps_its_engine_and_shows_no_credentials():
    engine = ringfeed.ray.Engine(num_cpus=0.5, runtime_env={"env_vars": {"TOKEN": "hush"}})
    copy = pickle.loads(pickle.dumps(ringfeed.DataLoader(range(4), num_workers=1, engine=engine)))
    assert vars(copy.engine) == vars(engine)
    assert repr(copy.engine) == "ringfeed.ray.Engine(num_cpus=0.5)"
