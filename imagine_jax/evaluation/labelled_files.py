"""Evaluation examples from the user's own inputs and expected outputs."""

from collections.abc import Callable, Mapping
from functools import partial

from imagine_jax.errors import InputError, add_error_context
from imagine_jax.evaluation.evaluator import EvaluationExample, ExampleLoader, LabelledFiles
from imagine_jax.image.conversion import format_image_size
from imagine_jax.inference.input_files import (
    InputFiles,
    Source,
    decode_example,
    find_input_files,
    pair_files,
)
from imagine_jax.inference.signature import Field, Signature
from imagine_jax.io import listing
from imagine_jax.io.codecs import PrimaryImage
from imagine_jax.io.listing import PairedFiles


def list_labelled_examples(
    signature: Signature,
    files: LabelledFiles,
    convert_example: Callable[[EvaluationExample], EvaluationExample] = lambda example: example,
    default_output: str | None = None,
) -> list[ExampleLoader]:
    """Return an example for each input in `files`, decoded by the codecs of `signature`.

    With one output, the truth of an input is the file of its stem. With several, that of output
    NAME is `<stem>.NAME.*`, as `apply` writes it, or `NAME/<stem>.*`. An output without any such
    file is left out of the truth. If no file names an output, all are of `default_output`.
    `convert_example` adapts each example to the recipe's metrics.
    """
    inputs = find_input_files(signature.inputs, [files.inputs], files.paired_paths, [files.truth])
    if len(inputs.sources) > 1 and files.truth.is_file():
        raise InputError(
            f"--truth={files.truth} is one file for {len(inputs.sources)} inputs; name a directory"
        )
    pairings = _pair_truth_files(inputs, signature.outputs, files, default_output)
    for name, pairing in [*inputs.pairings.items(), *pairings.items()]:
        with add_error_context(f"`{name}`"):  # A missing file is reported before any work.
            for source in inputs.sources:
                pairing.find_match(source)

    def load_example(source: Source) -> EvaluationExample:
        arrays = {name: x.array for name, x in decode_example(inputs, source).items()}
        primary, truth = PrimaryImage(source.path, next(iter(arrays.values()))), {}
        for name, pairing in pairings.items():
            path, field = pairing.find_match(source), signature.outputs[name]
            assert field.codec.decode
            truth[name] = field.codec.decode(path, primary).array
            if field.is_aligned:
                height, width = (signature.scale * n for n in primary.array.shape[:2])
                if truth[name].shape[:2] != (height, width):
                    raise InputError(
                        f"{path} is {format_image_size(truth[name])}, but the result of"
                        f" {source.path} is {width}x{height}; save it at that size"
                    )
        with add_error_context(source.path):
            prepared = signature.prepare_inputs(arrays, files.values)
            return convert_example(EvaluationExample(prepared, truth, path=source.path))

    return [partial(load_example, source) for source in inputs.sources]


def _pair_truth_files(
    inputs: InputFiles,
    outputs: Mapping[str, Field],
    files: LabelledFiles,
    default_output: str | None,
) -> dict[str, PairedFiles]:
    """Return the truth files of each of `outputs` that has any."""
    input_paths = [files.inputs, *files.paired_paths.values()]
    pair = partial(pair_files, inputs.sources)
    if len(outputs) == 1:
        return {name: pair(name, x.codec, files.truth, input_paths) for name, x in outputs.items()}
    suffixes = {suffix for field in outputs.values() for suffix in field.codec.suffixes}
    candidates = listing.list_files(files.truth, suffixes, input_paths)
    pairings = {}
    for name, field in outputs.items():
        unrelated = [file.path for file in candidates if not file.stem.endswith(f".{name}")]
        if len(unrelated) < len(candidates):
            pairings[name] = pair(name, field.codec, files.truth, [*input_paths, *unrelated])
        elif (files.truth / name).is_dir():
            pairings[name] = pair(name, field.codec, files.truth / name, input_paths)
    if not pairings and default_output:
        codec = outputs[default_output].codec
        return {default_output: pair(default_output, codec, files.truth, input_paths)}
    if not pairings:
        raise InputError(
            f"the names in --truth={files.truth} do not say which output they are; name them"
            f" STEM.OUTPUT.png or OUTPUT/STEM.png, where OUTPUT is {' or '.join(outputs)}"
        )
    listing.report_unused_files(
        [file.path for file in candidates],
        {path for pairing in pairings.values() for path in pairing.paths},
        f"the name has none of the outputs {', '.join(outputs)}",
    )
    return pairings
