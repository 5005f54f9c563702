"""Pins a model to exact files, and brings those files to a local folder."""

from pathlib import Path

from rowmill.backends.filesystems import storage_error
from rowmill.backends.model import folders, gguf_files, hub
from rowmill.backends.model.file_kinds import ADAPTER_CONFIG, kind_of
from rowmill.backends.model.torchvision_models import TORCHVISION, weights_of
from rowmill.backends.types.execution import ModelFiles
from rowmill.schemas.digests import digest
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Job
from rowmill.schemas.keys import HUB_OR_PATH_KEYS, is_gguf
from rowmill.schemas.public import hider
from rowmill.schemas.retries import retried
from rowmill.schemas.stored import ModelPin, Source

_ADDRESS = {"uri", "revision", "subfolder"}
_CONFIG = "config.json"


def served_name(job: Job) -> str:
    return (job.hardware.server and job.hardware.server.model) or job.model.uri


def content_of(source: Source, kind: str) -> str:
    """A string that changes whenever the source's files of that kind do, such as "weights" or "tokenizer"."""
    if source.commit:
        return "/".join(filter(None, [source.commit, source.subfolder]))
    if is_gguf(source.uri):
        return digest(*source.digests.values())
    counted = {name: content for name, content in source.digests.items() if source.adopted.get(name) != content}
    return digest({name: content for name, content in counted.items() if (kind_of(name) or "weights") == kind})


class ModelSources:
    """The pinned sources of a job's weights, tokenizer and adapter.

    Whatever `earlier` pinned stays pinned, and costs no network call.
    """

    def __init__(self, job: Job, earlier: ModelPin | None) -> None:
        self._job, model = job, job.model
        before = (earlier.weights, earlier.tokenizer, earlier.adapter) if earlier else ()
        self._earlier = {source.address: source for source in before if source}
        source_of_uri = Source(uri=model.uri, revision=model.revision, subfolder=model.subfolder)
        self._weights = named = self._pin("model.uri", source_of_uri, _CONFIG, ADAPTER_CONFIG)
        self._adapter = self._pin("model.adapter", Source(uri=model.adapter), ADAPTER_CONFIG) if model.adapter else None
        if "adapter" in (named.holds or ()):
            if self._adapter and self._adapter.address != named.address:
                raise JobError(
                    "model.adapter: model.uri holds an adapter already, and only one can be merged. "
                    "Remove the key, or give the base model as model.uri."
                )
            self._adapter, self._weights = named, named if "model" in (named.holds or ()) else self._base_of(named)
        self._tokenizer = (
            self._pin("model.tokenizer", Source(uri=model.tokenizer)) if model.tokenizer else self._weights
        )

    @property
    def pinned(self) -> tuple[Source, Source, Source | None]:
        """The sources of the weights, the tokenizer and the adapter, without secrets, for storing."""
        return self._public(self._weights), self._public(self._tokenizer), self._adapter and self._public(self._adapter)

    @property
    def identity(self) -> str:
        """A digest that is equal only for the same files at the same addresses."""
        pinned = [source.model_dump(include={"address", "commit", "digests"}) for source in self.pinned if source]
        return digest(pinned, self._job.model.trust_remote_code, served_name(self._job))

    def fetch(self, tensors: bool) -> ModelFiles:
        """Bring the files to local folders. The model's tensors come only with `tensors`, and an adapter's always."""
        model = self._job.model
        if model.uri.startswith(TORCHVISION):
            return ModelFiles(model.uri, None)
        weights = vocabulary = self._fetch("model.uri", self._weights, tensors)
        adapter = self._adapter and self._fetch("model.adapter", self._adapter, False, adapter=True)
        if self._adapter is self._weights:
            weights = folders.without_adapter(weights)
        elif adapter and self._adapter and "tokenizer" in (self._adapter.holds or ()):
            vocabulary = adapter
        if model.tokenizer:
            vocabulary = self._fetch("model.tokenizer", self._tokenizer, False)
        return ModelFiles(
            str(weights),
            str(vocabulary) if has_tokenizer(vocabulary) else None,
            str(adapter) if adapter else None,
            model.trust_remote_code,
        )

    def _fetch(self, key: str, source: Source, tensors: bool, adapter: bool = False) -> Path:
        if source.commit:
            return hub.fetch(key, source, tensors, adapter)
        folder = folders.fetch(key, source, tensors, adapter, self._job.model.storage_options)
        if is_gguf(source.uri):
            ((name, content),) = source.digests.items()
            return gguf_files.as_folder(folder / name, content)
        return folder

    def _base_of(self, adapter: Source) -> Source:
        fix = "Give its base model as model.uri, and the adapter as model.adapter."
        if adapter.base is None:
            raise JobError(f"model.uri: it holds only an adapter, which names no base model. {fix}")
        name, revision = adapter.base
        # The name may be a stranger's, so it leads only where PEFT would go: to the hub, or to a folder here.
        if not (hub.is_hub_name(name) or Path(name).is_dir()):
            raise JobError(f"model.uri: it holds only an adapter, whose base model {name!r:.200} is not here. {fix}")
        base = Source(uri=name, revision=revision) if hub.is_hub_name(name) else Source(uri=str(Path(name).absolute()))
        try:
            pinned = self._pin("model.uri", base, _CONFIG)
        except JobError:
            pinned = None
        if pinned is None or "adapter" in (pinned.holds or ()):
            raise JobError(
                f"model.uri: it holds only an adapter, whose base model {name!r:.200} cannot be loaded. {fix}"
            )
        return pinned

    def _public(self, source: Source) -> Source:
        hide = hider(self._job, *HUB_OR_PATH_KEYS, "model.revision", "model.subfolder")
        return source.model_copy(update=hide(source.model_dump(include=_ADDRESS)))

    def _pin(self, key: str, source: Source, *markers: str) -> Source:
        # Two addresses that came from the environment look alike once redacted.
        address = digest(source.model_dump(include=_ADDRESS))
        return self._resolve(key, source.model_copy(update={"address": address}), markers, self._earlier.get(address))

    def _resolve(self, key: str, source: Source, markers: tuple[str, ...], earlier: Source | None) -> Source:
        if source.uri.startswith(TORCHVISION):
            if source.revision or source.subfolder or self._job.model.adapter or self._job.model.tokenizer:
                raise JobError("model: a torchvision model takes no revision, subfolder, adapter or tokenizer.")
            # The name of the weights' file holds their digest.
            return source.model_copy(update={"commit": weights_of(source.uri).url.rpartition("/")[2]})
        if hub.is_hub_name(source.uri):
            return hub.pin(key, source, markers or ("tokenizer_config.json", "tokenizer.json", _CONFIG), earlier)
        try:
            return retried(lambda: folders.pin(key, source, markers, self._job.model.storage_options, earlier))
        except Exception as error:
            raise storage_error(key, f"read {source.uri}", error) from None


def has_tokenizer(folder: Path) -> bool:
    """Whether the folder has tokenizer files. Without any, transformers would make up an empty tokenizer."""
    return any(kind_of(file.name) == "tokenizer" for file in folder.iterdir())


class NamedModel(ModelSources):
    """A model that a server holds: it has a name, and no files to pin or fetch."""

    def fetch(self, tensors: bool) -> ModelFiles:
        return ModelFiles(served_name(self._job), None)

    def _resolve(self, key: str, source: Source, markers: tuple[str, ...], earlier: Source | None) -> Source:
        return source
