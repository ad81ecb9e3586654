"""A job with an attached image that is stopped midway, as a budget stops it."""

import asyncio
import base64

from cyberined.engines.base import EngineRequest
from cyberined.system.tasks import first_of
from tests.agents.model.script import PNG


def put_image(harness):
    image = harness.scratch / "dot.png"
    image.write_bytes(base64.b64decode(PNG))
    return image


def stop_once(condition, harness, engine, images):
    """Start a job, and stop it once the condition holds. It must not end by itself."""
    request = EngineRequest("Do the task.", harness.scratch / "prompt.md", images=images)

    async def watch():
        while not condition():
            await asyncio.sleep(0.05)

    answer = harness.call(lambda job: first_of(engine.work(request, job), watch()))
    assert answer is None, harness.conversation_file.read_text()
