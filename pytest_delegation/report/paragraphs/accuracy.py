"""The paragraphs of a failure that say what quantization has cost, and where."""

from collections.abc import Iterator

from ...checks.accuracy.limits import far_below, is_poor_anyway, judged_sqnr, outliers_of
from ...core.findings import Accuracy, LayerLoss, OutputAccuracy, Shortfall
from ...core.options import DEFAULT_MIN_SQNR
from ...core.result import Result
from ...core.wording import at_most, counted, indented, of_method, verbatim

_MAX_OUTPUTS = 3
_MAX_SAMPLES = 10


def is_ruined(result: Result) -> bool:
    accuracy = result.accuracy
    if result.against_model and accuracy and accuracy.calibration_problem:
        # The example does not suit the finished program, and quantization is not to blame.
        return False
    return any(s.name == "min_sqnr" and s.figure < DEFAULT_MIN_SQNR for s in result.shortfalls)


def degradation(result: Result) -> Iterator[list[str]]:
    # What other weights or a mismatched state lose says nothing about quantization.
    if result.is_of_another_model or result.mismatched_state:
        return
    for accuracy in result.accuracies:
        if own := [each for each in result.shortfalls if each.method == accuracy.method]:
            yield from _degradation(result, accuracy, own)


def _degradation(result: Result, accuracy: Accuracy, own: list[Shortfall]) -> Iterator[list[str]]:
    yield [line for missed in own for line in _missed(missed, accuracy)]
    if accuracy.against == "unrounded":
        yield [
            "The model came converted. Unrounded is the same graph, with its activations clipped "
            "but not rounded."
        ]
    if is_poor_anyway(result):
        yield ["It misses the limit without rounding too, so no quantizer can mend this."]
        return
    if accuracy.calibration_problem:
        yield [accuracy.calibration_problem]
    yield worst_layers(accuracy)
    if against := result.against_model:
        yield [
            f"These figures are those of {against.program} itself. Check the model without "
            "program to see which layers lose the most."
        ]
    # Whoever has set a limit means the figures to be real.
    limits = {(missed.name, missed.limit) for missed in result.shortfalls}
    if limits == {("min_sqnr", DEFAULT_MIN_SQNR)} and result.shortfalls[-1] in own:
        yield ['If the weights or the data are only placeholders, set min_sqnr="off".']


def _missed(missed: Shortfall, accuracy: Accuracy) -> Iterator[str]:
    data = counted(accuracy.samples, f"{accuracy.data} sample")
    if accuracy.data == "example":
        data = "the example input"
    data = of_method(data, accuracy.method)
    if missed.name == "min_agreement":
        yield (
            f"The top class is the {accuracy.against} model's on {100 * missed.figure:.3g} % "
            f"of {data} (min_agreement: {missed.limit:g})."
        )
    elif missed.name == "max_metric_drop":
        yield (
            f"The metric falls by {missed.figure:.4g}, from {accuracy.metric_float:.4g} to "
            f"{accuracy.metric_quantized:.4g} (max_metric_drop: {missed.limit:g})."
        )
    elif missed.name == "min_metric":
        yield (
            f"The metric is {missed.figure:.4g} (min_metric: {missed.limit:g}). "
            f"The {accuracy.against} model has {accuracy.metric_float:.4g}."
        )
    else:
        yield f"SQNR, quantized against {accuracy.against}, on {data}:"
        figures = {o: judged_sqnr(o, accuracy.samples, missed.limit) for o in accuracy.outputs}
        below = [output for output, figure in figures.items() if figure < missed.limit]
        below.sort(key=lambda output: (output.proves_little, figures[output]))
        yield from indented(at_most([_output(each, missed.limit) for each in below], _MAX_OUTPUTS))


def _output(output: OutputAccuracy, least: float) -> str:
    collapsed = f" Every value became {output.collapsed_to}." if output.collapsed_to else ""
    figure = f"{output.name}: {output.sqnr_db:g} dB (min_sqnr: {least:g})"
    if output.sqnr_db < least:
        return f"{figure}.{collapsed}"
    outliers = outliers_of(output, least)
    named = [f"{each.sample} ({each.sqnr_db:g} dB)" for each in outliers[:_MAX_SAMPLES]]
    more = f", and {len(outliers) - len(named)} more" if outliers[len(named) :] else ""
    return (
        f"{figure} is the median, but more than a twentieth of the samples are below "
        f"{far_below(least):g} dB: {'sample' if len(named) == 1 else 'samples'} "
        f"{', '.join(named)}{more}."
    )


def worst_layers(accuracy: Accuracy) -> list[str]:
    lines = list(_layers(accuracy.worst_layers))
    return ["The layers that lose the most:", *lines] if lines else []


def _layers(layers: tuple[LayerLoss, ...]) -> Iterator[str]:
    for layer in layers:
        figure = f"Its own SQNR is {layer.sqnr_db:g} dB."
        if layer.output_sqnr_db is not None:
            figure = f"Quantizing it alone leaves the output {layer.output_sqnr_db:g} dB."
        yield layer.title
        yield from indented([verbatim(layer.source_line), figure, layer.cause])
