"""Makes and uses networks as a daemon does, cancels them at all moments, and prints what is left.

It runs on a test's machine, which has a web server on port 4000.
"""

import asyncio
import resource
import shutil
import sys

import psutil

from cyberined.sandbox.private_network import private_network, with_loopback_only, with_pasta


async def use(has_outside, *, is_starved=False):
    loop = asyncio.get_running_loop()
    prefix = with_pasta() if has_outside else with_loopback_only(shutil.which("bwrap"))
    async with private_network(prefix, has_outside=has_outside) as network:
        network.observe_connections()
        await network.let_through(["http://127.0.0.1:4000"])
        with network.new_socket("127.0.0.1") as client:
            client.connect(("127.0.0.1", 4000))
            client.setblocking(False)
            if is_starved:
                limits = resource.getrlimit(resource.RLIMIT_NOFILE)
                resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
                await asyncio.sleep(0.05)
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            await loop.sock_sendall(client, b"GET /page HTTP/1.0\r\n\r\n")
            assert (await asyncio.wait_for(loop.sock_recv(client, 99), 60)).startswith(b"HTTP")
        if not is_starved:  # this arrives while the network is being closed
            loop.call_soon(asyncio.current_task().cancel)


async def main(has_outside):
    await use(has_outside, is_starved=True)
    descriptors = psutil.Process().num_fds()
    for number in range(15):
        job = asyncio.create_task(use(has_outside))
        await asyncio.wait([job], timeout=0.006 * number if number else None)
        job.cancel()
        await asyncio.wait([job])
        assert job.cancelled(), job.exception()
    descriptors = psutil.Process().num_fds() - descriptors
    print(f"{descriptors} descriptors, {len(asyncio.all_tasks()) - 1} tasks")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] == "True"))
