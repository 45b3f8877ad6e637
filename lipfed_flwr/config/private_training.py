"""Which runs can have `dp-model-epsilon`. The server checks this, and each node again."""

from lipfed_flwr.config import catalog
from lipfed_flwr.config.options import declared_classes
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import RefusalError

PRIVATE_METHODS = {"fedavg", "lipfed", "adapt", "afl", "term", "gifair", "fedntd", "scaffold"}
PRIVATE_METHODS |= {"fedprox", "qfedavg", "fedfv", "fairfed", "fedminmax", "fjord", "fedmgda"}
PRIVATE_METHODS |= {"fedavgm", "fedbn", "ditto", "local"}
"""The built-in methods whose shared model meets the training rows in the clipped steps alone."""


def check_can_train_privately(settings: Settings) -> None:
    if settings.dp_model_epsilon and (cause := _why_not(settings) or _why_not_method(settings)):
        raise RefusalError(f"With dp-model-epsilon, {cause}")


def _why_not(settings: Settings) -> str | None:
    assert settings.dp_model_epsilon
    if not settings.is_private:
        return (
            "the sites' sizes and statistics need a budget too, which adds to it. Set "
            "dp-total-epsilon, for example to a fifth of dp-model-epsilon."
        )
    if settings.dp_model_epsilon < 0.1 or (settings.dp_delta or 1) < 1e-9:
        return "the accountant needs an epsilon of 0.1 or more, and a dp-delta of 1e-9 or more."
    if not 1e-4 <= settings.max_gradient_norm <= 1e4:
        return "max-gradient-norm bounds each example's gradient. Set it from 0.0001 to 10000."
    if settings.precision != "float32":
        return "each example's gradient is clipped in float32. Leave out precision."
    return None


def _why_not_method(settings: Settings) -> str | None:
    for name, part in declared_classes(settings.method).items():
        if name in catalog.METHODS and name not in PRIVATE_METHODS:
            return (
                f"{name} cannot be used: it reads the training rows outside the clipped steps. "
                "Take another method, such as fedavg or lipfed."
            )
        # A server rule sees only what is private already. A subclass does not inherit the promise.
        if hasattr(part, "correct_gradients") and not vars(part).get("trains_privately"):
            return (
                f"the class {name} must set trains_privately = True. That is right if its hooks "
                "treat each example by itself, and it reads the training rows in no other way."
            )
        if (
            hasattr(part, "held_out_rows")
            and part.held_out_rows.__qualname__ != "Method.held_out_rows"
        ):
            return f"{name} cannot have held_out_rows: one more record could move the others."
        if name == "lipfed" and settings.lipfed_barrier != "round":
            return (
                "LipFed's barrier on each minibatch cannot be used: through it one record moves the "
                "gradients of all others. Take lipfed-preset = lift, with lipfed-barrier = round."
            )
        if name == "local" and settings.class_weight != "none":
            return "local cannot have class-weight, which it takes from exact counts. Leave it out."
    return None
