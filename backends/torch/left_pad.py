"""Opens the engine that runs a model's own code, in left-padded batches."""

from collections.abc import Callable

from rowmill.backends.engine.loop import Engine
from rowmill.backends.engine.padded_scheduler import PaddedScheduler
from rowmill.backends.heads.images import ImageHead
from rowmill.backends.heads.opening import open_head
from rowmill.backends.kernels.cpu.outputs import HostSampling, compile_sampler
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.processor import Processor
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.torch.padded import PaddedModel
from rowmill.backends.torch.padded_images import PaddedImageModel
from rowmill.backends.torch.segments import SegmentModel, load_network
from rowmill.backends.torch.seq2seq import Seq2SeqModel, SourceHead
from rowmill.backends.types.protocols import Head
from rowmill.backends.types.route import ModelFiles, Route


def open_model(files: ModelFiles, facts: ModelFacts, route: Route, device: str) -> Engine:
    padded: PaddedModel | SegmentModel
    wrap: Callable[[Head], Head] | None = None
    if facts.own_window and route.window:
        padded = SegmentModel(load_network(files, facts.config, route.dtype).to(device), route.window)
    elif route.images and facts.vision:
        model = load_model(files, route.dtype, route.task.kind, facts.family, images=True).to(device)
        padded, wrap = PaddedImageModel(model, facts.rotary_threshold, Processor(files, facts.vision.token)), ImageHead
    else:
        model = load_model(files, route.dtype, route.task.kind, facts.family)
        padded = (Seq2SeqModel if facts.family == "seq2seq" else PaddedModel)(model.to(device), facts.rotary_threshold)
        wrap = (lambda head: SourceHead(head, model)) if facts.family == "seq2seq" else None

    def head_for(route: Route) -> Head:
        head = open_head(files, facts, route)
        return wrap(head) if wrap else head

    compile_sampler(route.task.kind, route.samples)
    scheduler = PaddedScheduler(route.limits.max_batch_rows, route.limits.max_batch_tokens, padded.rules)
    return Engine(scheduler, HostSampling(padded), head_for(route), head_for=head_for)
