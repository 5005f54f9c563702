import ssl
from functools import cache

import pytest

from tests.support.billing_servers import KEY, KEY_VARIABLE, billing_server
from tests.support.buying import Buyer
from tests.support.storage_faults import Bucket, Store

# Loading the certificates for each client would take longer than its job.
_cached_context = cache(ssl.create_default_context)


@pytest.fixture
def api():
    """Tests of both providers parametrise it."""
    return "openai"


@pytest.fixture
def provider(api, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    monkeypatch.setattr(ssl, "create_default_context", _cached_context)
    with billing_server(api) as provider:
        yield provider


@pytest.fixture
def buyer(mill, provider):
    return Buyer(mill, provider)


@pytest.fixture
def spawning_buyer(spawning_mill, provider):
    return Buyer(spawning_mill, provider)


@pytest.fixture
def bucket(buyer):
    """Moves the buyer's output to an object store."""
    store = Store(Bucket, buyer.mill.folder)
    buyer.out = store.uri
    return store
