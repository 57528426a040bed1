import asyncio
import threading

from treevault_app.server.monitoring.health import Health
from treevault_schemas.errors import Unavailable


def test_a_busy_store_leaves_the_last_verdict_and_a_silent_one_fails():
    async def scenario():
        free = threading.Event()
        patient, impatient = Health(free.wait, 3600), Health(free.wait, 0)
        try:
            verdicts = await asyncio.gather(*(h.is_good() for h in (patient, patient, impatient)))
        finally:
            free.set()
        assert verdicts == [True, True, False]
        while not await impatient.is_good():
            pass

    asyncio.run(scenario())


def test_a_failed_ping_holds_until_one_succeeds():
    async def scenario():
        down = True

        def ping():
            if down:
                raise Unavailable("down")

        health = Health(ping, 3600)
        while await health.is_good():
            pass
        assert not await health.is_good()
        down = False
        while not await health.is_good():
            pass

    asyncio.run(scenario())
