"""Resolves the `acceptance` option."""

import copy
import re

from specjax.rules.lossless import Block, Match, Rejection
from specjax.rules.protocol import Rule
from specjax.utils.errors import OptionError, show, summary
from specjax.utils.settings import settings_of
from specjax.utils.user_modules import import_user_module

RULES: dict[str, Rule] = {rule.name: rule for rule in (Match(), Rejection(), Block())}
_CLASS_NAME = re.compile(r"(?P<module>[^\W\d][\w.]*):(?P<class>[^\W\d]\w*)")


def make_rule(option: str, choice: object) -> Rule:
    """Returns a copy, since programs are traced long after the rule was given."""
    if isinstance(choice, str) and choice in RULES:
        return RULES[choice]
    found = choice
    if isinstance(choice, str) and (named := _CLASS_NAME.fullmatch(choice)):
        found = getattr(import_user_module(named["module"]), named["class"], None)
        if found is None:
            raise OptionError(f"The module {named['module']} has no class {named['class']}.")
    if isinstance(found, type) and issubclass(found, Rule):
        found = _with_defaults(found)
    if not isinstance(found, Rule):
        raise OptionError(
            f"{option} must be {', '.join(map(repr, RULES))}, a specjax.Rule, or 'module:Class' "
            f"that names one, as in 'examples.typical:Typical', but got {show(choice)}."
        )
    if found.reproduces_plain and not found.lossless:
        raise OptionError(f"{found.name} states reproduces_plain, so it must state lossless too.")
    return copy.deepcopy(found)


def _with_defaults(rule_class: type[Rule]) -> Rule:
    try:
        return rule_class()
    except TypeError as error:
        raise OptionError(
            f"{rule_class.__name__}() failed ({summary(error)}). Give its arguments defaults, or "
            "pass an instance."
        ) from error


def identify_rule(rule: Rule) -> str:
    """Tells a rule and its settings from others, so that a resumed job can compare them."""
    kind = type(rule)
    if kind.__module__.startswith("specjax."):
        return rule.name
    return f"{kind.__module__}:{kind.__qualname__} {settings_of(rule, Rule)}"
