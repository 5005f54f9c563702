"""The stored records of money: ledger entries, claims, and batches that are with a provider."""

from typing import Literal

from rowmill.schemas.stored import Record, Versioned


class Spending(Record):
    """What some requests have cost, in the currency of the job's prices."""

    cost: float = 0.0
    # The part of `cost` that no reply has confirmed. It is the most that those requests can have cost.
    unconfirmed: float = 0.0
    # These count only the requests that were answered. Cached tokens are prompt tokens, and thoughts are new ones.
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    thought_tokens: int = 0

    def __add__(self, other: "Spending") -> "Spending":
        return Spending(**{name: value + getattr(other, name) for name, value in self})

    @classmethod
    def lost(cls, cost: float) -> "Spending":
        return cls(cost=cost, unconfirmed=cost)


class Owner(Record):
    """One run, and the process that it is in."""

    id: str
    # A digest that is equal only for processes that can look up one another's `pid`.
    machine: str
    pid: int
    # When the process began, in seconds since the machine did.
    started: float


class PayingShard(Record):
    """The parts of one `--shard` task."""

    plan_id: str
    index: int
    count: int


class LedgerEntry(Record):
    """The state of one account: a stage's live requests in one run, or one batch. The highest `number` holds."""

    account: str
    number: int
    # The stage's folder, from the outermost one. Empty for a job without steps, and for a sample.
    path: str
    shard: PayingShard | None = None
    spent: Spending = Spending()
    # The most that may be spent beyond that without a further entry.
    reserved: float = 0.0
    # The run that sends the requests. None for a batch, which outlives its run.
    owner: Owner | None = None
    # Seconds since 1970.
    written: float

    @property
    def total(self) -> float:
        return self.spent.cost + self.reserved


class LedgerFile(Versioned):
    """A file in `_rowmill/ledger`: one new entry, or the latest ones of the files that it has replaced."""

    entries: tuple[LedgerEntry, ...]


class ClaimRecord(Versioned):
    """A file in `_rowmill/claims`: a run's sole right to pay for a folder's rows, or for one shard's."""

    owner: Owner
    shard: PayingShard | None
    # Seconds since 1970.
    written: float


class OpenBatch(Versioned):
    """A file in `_rowmill/batches/open`: a batch from before it is created until its results are stored."""

    # Our own name for it, which begins each request's id. It opens with the time, in 8 hexadecimal digits.
    label: str
    # `prepared`: the provider has not been asked to create it. `sent`: it may have been. `created`: `id` is known.
    state: Literal["prepared", "sent", "created"] = "prepared"
    id: str = ""
    # The id of the run that submits it.
    owner: str
    path: str
    shard: PayingShard | None
    fingerprint: str
    # A digest of the API, the URL and the name of the key's variable.
    server: str
    # What its tokens are charged at, as `Price` stores it. The job's price may change before it ends.
    price: dict[str, float | None] | None
    max_cost: float
    requests: int
    generates: bool
    size: int
    # The bytes of all our batches at that server when this one was submitted, with its own.
    queued: int
    # Just before it was sent: the provider's newest batches, and when the first of them was created.
    earlier: tuple[str, ...] = ()
    earlier_time: float = 0.0
    # By the provider's clock: when a run first looked for it, without knowing whether it was created.
    missed_time: float | None = None
    # The only batches that can be this one, once the provider's list has had time to show it.
    suspects: tuple[str, ...] | None = None
