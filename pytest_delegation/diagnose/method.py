"""In a program with several methods, find the one to look into."""

from collections.abc import Iterator
from dataclasses import replace

from ..case import Case
from ..model import ModelUnderTest
from ..result import Result
from .failure import FailedCase, fails_alike


def method_at_fault(result: Result) -> str | None:
    """The first method that a finding names, in the order in which findings decide the status."""
    return next(filter(None, _named_methods(result)), None)


def _named_methods(result: Result) -> Iterator[str | None]:
    if result.error:
        yield result.error.method
    # Until this is mended, the method has other ops than it will have.
    yield from (each.method for each in result.unshared_buffers)
    yield from (op.method for op in result.unwanted_ops)
    yield from result.methods_without_delegate
    yield from (fault.method for fault in result.faults_to_mend)
    yield from (each.method for each in result.spoilt_state)
    yield from (each.name for each in result.methods if each.numerics and not each.numerics.matches)
    yield result.wrong_run.method if result.wrong_run else None
    yield from (each.method for each in result.shortfalls)
    yield from (each.method for each in result.budgets if each.excess)


def method_alone(failed: FailedCase) -> FailedCase:
    """The failure of one method, whose variants are checked without the other methods."""
    methods = failed.model.methods
    if not methods:
        return failed
    name = method_at_fault(failed.result)
    if name is None and (error := failed.result.error) and not error.inconclusive:
        # All methods are lowered in one call, whose error does not say which it is of.
        alone = ((n, failed.try_variant(each, failed.case)) for n, each in methods.items())
        name = next((n for n, found in alone if found and fails_alike(failed.result, found)), None)
    return replace(failed, model=methods[name or next(iter(methods))])


def among_the_others(alone: FailedCase, whole: ModelUnderTest) -> FailedCase:
    """The same failure, whose variants take the method's place in the whole program."""

    def run_whole(variant: ModelUnderTest, case: Case) -> Result:
        if variant.methods:
            return alone.run_variant(variant, case)

        def with_its_settings(each: ModelUnderTest) -> ModelUnderTest:
            return replace(each, recipe=replace(variant.recipe, quantizer=each.recipe.quantizer))

        changed = whole.with_each(with_its_settings)
        methods = {**changed.methods, str(variant.method): variant}
        return alone.run_variant(changed.with_methods(methods), case)

    return replace(alone, run_variant=run_whole, whole=whole) if whole.methods else alone
