"""Hundreds of workers, under the usual limit on open files."""

from helpers.processes import run, script


def test_192_workers_lose_nothing_to_kills_and_take_one_page_of_dev_shm():
    run(
        script(
            """
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            sys.modules["torch"] = None
            rows = np.arange(2000 * 30, dtype=np.int32).reshape(2000, 30)
            for in_order in (True, False):
                seen = []
                for batch in ringfeed.DataLoader(rows, num_workers=192, prefetch_factor=4, in_order=in_order):
                    seen.append(np.asarray(batch)[0])
                    if len(seen) == 500:
                        (board,) = Path("/dev/shm").glob(f"ringfeed.board.{os.getpid()}.*")
                        assert board.stat().st_size <= 4096
                        for name in ("rf:prefetch-0", "rf:prefetch-70", "rf:prefetch-191"):
                            eventually(lambda: process_named(name)).kill()
                assert np.array_equal(seen if in_order else np.sort(seen, axis=0), rows)
                processes_end()
            """,
            with_torch=False,
        )
    )


def test_192_environment_workers_step_as_one_process_does():
    run(
        script(
            """
            resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
            many, none = (ringfeed.VectorEnv.native("CartPole-v1", 192, num_workers=n) for n in (192, 0))
            assert np.array_equal(many.reset(seed=1)[0], none.reset(seed=1)[0])
            for actions in np.random.default_rng(0).integers(2, size=(30, 192)):
                assert all(map(np.array_equal, many.step(actions)[:4], none.step(actions)[:4]))
            """,
            with_torch=False,
        )
    )
