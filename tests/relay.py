"""A loopback TCP relay that delays traffic, as the network to a remote kernel does."""

import asyncio
import random
import threading
from contextlib import contextmanager, suppress


@contextmanager
def start_relay(target_port, max_delay_seconds):
    """Yield a loopback port that forwards to `target_port`, in order and with random delays."""
    loop, rng = asyncio.new_event_loop(), random.Random(0)

    async def forward_stream(reader, writer):
        queue = asyncio.Queue()

        async def read_chunks():
            with suppress(OSError):
                while chunk := await reader.read(1 << 20):
                    queue.put_nowait((loop.time() + rng.uniform(0, max_delay_seconds), chunk))
            queue.shutdown()

        async def write_chunks():
            with suppress(asyncio.QueueShutDown, OSError):
                while True:
                    due_time, chunk = await queue.get()
                    await asyncio.sleep(due_time - loop.time())
                    writer.write(chunk)
                    await writer.drain()

        try:
            await asyncio.gather(read_chunks(), write_chunks())
        finally:
            writer.close()

    async def handle_connection(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(
            forward_stream(client_reader, server_writer),
            forward_stream(server_reader, client_writer),
        )

    async def stop_server():
        server.close()
        server.abort_clients()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    def run_coroutine(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = run_coroutine(asyncio.start_server(handle_connection, "127.0.0.1", 0))
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        run_coroutine(stop_server())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
