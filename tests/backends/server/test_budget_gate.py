import asyncio

from rowmill.backends.server.budget import BudgetGate
from rowmill.backends.types.results import Usage
from rowmill.schemas.hardware import Price


def test_a_request_that_cannot_fit_does_not_starve_one_that_can():
    left, sent = [0.0], []
    gate = BudgetGate(Price(input=1e6, output=1e6), lambda asked: asked.needed * (asked.needed <= left[0]))

    async def send(tokens):
        async with gate.admit(Usage(tokens, 0)):
            sent.append(tokens)

    async def main():
        tasks = [asyncio.create_task(send(tokens)) for tokens in (2, 1)]
        for step in range(20):
            await asyncio.sleep(0)
            if step > 5:
                left[0] = 1.0
                gate.after_output()
        for task in tasks:
            task.cancel()

    asyncio.run(main())
    assert sent == [1]
