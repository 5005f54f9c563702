"""Opens the engine that runs a model's transformers code, in left-padded batches."""

from collections.abc import Callable

from rowmill.backends.engine.loop import EngineCore
from rowmill.backends.engine.padded_scheduler import PaddedScheduler
from rowmill.backends.kernels.cpu.outputs import HostSamplingRunner, compile_sampler
from rowmill.backends.model.facts import ModelFacts
from rowmill.backends.model.processor import Processor
from rowmill.backends.output_processors.factory import open_processor
from rowmill.backends.output_processors.images import ImageOutputProcessor
from rowmill.backends.torch.checkpoint import load_model
from rowmill.backends.torch.padded import PaddedImageModel, PaddedModel
from rowmill.backends.torch.segments import SegmentModel, load_network
from rowmill.backends.torch.seq2seq import Seq2SeqModel, Seq2SeqOutputProcessor
from rowmill.backends.types.batch import OutputProcessor
from rowmill.backends.types.execution import ExecutionConfig, ModelFiles


def open_model(files: ModelFiles, facts: ModelFacts, execution: ExecutionConfig, device: str) -> EngineCore:
    padded: PaddedModel | SegmentModel
    wrap: Callable[[OutputProcessor], OutputProcessor] | None = None
    if facts.trained_window and execution.window:
        padded = SegmentModel(load_network(files, facts.config, execution.dtype).to(device), execution.window)
    elif execution.images and facts.vision:
        model = load_model(files, execution.dtype, execution.task.kind, facts.family, images=True).to(device)
        padded = PaddedImageModel(model, facts.rotary_threshold, Processor(files, facts.vision.token))
        wrap = ImageOutputProcessor
    else:
        model = load_model(files, execution.dtype, execution.task.kind, facts.family)
        padded = (Seq2SeqModel if facts.family == "seq2seq" else PaddedModel)(model.to(device), facts.rotary_threshold)
        wrap = (lambda processor: Seq2SeqOutputProcessor(processor, model)) if facts.family == "seq2seq" else None

    def processor_for(execution: ExecutionConfig) -> OutputProcessor:
        processor = open_processor(files, facts, execution)
        return wrap(processor) if wrap else processor

    compile_sampler(execution.task.kind, execution.samples)
    scheduler = PaddedScheduler(execution.limits.max_batch_rows, execution.limits.max_batch_tokens, padded.rules)
    return EngineCore(scheduler, HostSamplingRunner(padded), processor_for(execution), processor_for=processor_for)
