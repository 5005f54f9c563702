"""rowmill as a model provider for inspect: `inspect eval TASK --model rowmill/MODEL`.

inspect imports this module as an entry point whichever model it runs, so the provider is imported only when used.
"""

from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="rowmill")
def rowmill() -> type[ModelAPI]:
    from rowmill.runner.inspect_provider.provider import RowmillAPI

    return RowmillAPI
