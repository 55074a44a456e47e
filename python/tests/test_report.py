import relight
from relight._report import make_report


def report_of(**changes):
    details = relight.recover().details
    details["blame"] |= changes.pop("blame", {})
    return str(make_report(details | changes, "headline", None))


def test_the_likeliest_kernel_is_never_elided():
    names = [f"kernel{number}" for number in range(40)]
    text = report_of(blame={"suspects": names, "likeliest": "kernel1"})
    assert "Likeliest kernel: kernel1.\nOther suspects, the latest last: (23 more), " in text
    assert "precise=True" in text


def test_only_the_programs_own_variables_are_named():
    names = ["cublas::internal::deviceConstants", "mine"]
    assert report_of(outcome="recovered", variables_reset=names).endswith("addresses: mine.")
    assert report_of(outcome="recovered", variables_reset=names[:1]) == "headline"
