"""The parser of input distributions (domains)."""

from fuzzing import allow_short_input_errors, generate_token_strings
from hypothesis import given

from studykit.ops import input_distributions


@given(
    generate_token_strings(
        "uniform", "normal", "signed", "special", "(", ")", ",", ";", "-1", "1e400", "nan", "0", "2.5", " "
    )
)
def test_canonical_domains_are_stable_or_raise_input_errors(text):
    with allow_short_input_errors():
        canonical_domain = input_distributions.canonicalize_domain(text)
        assert input_distributions.canonicalize_domain(canonical_domain) == canonical_domain
