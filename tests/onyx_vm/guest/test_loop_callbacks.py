def test_callbacks_run_in_order_unless_cancelled_and_one_that_raises_ends_the_run(project):
    source = """
        @program
        async def main() -> None:
            loop, seen = asyncio.get_running_loop(), []
            handles = [loop.call_soon(seen.append, number) for number in range(3)]
            handles[1].cancel()
            await asyncio.sleep(0)

            def report():
                raise ValueError(f"{seen} {[handle.cancelled() for handle in handles]}")

            loop.call_soon(report)
            await sleep(60)
    """
    error = project.run(source).error
    assert (error["type"], error["message"]) == ("ValueError", "[0, 2] [False, True, False]")
