"""Plain words for the names, scopes and tags of the monitor's files."""

import re

# By the last part of an anomaly's tag, which is a scope or mindstudio-probe's word for one.
_MEANINGS = {
    "actv": "activation",
    "actv_grad": "activation's gradient",
    "acc_grad": "gradient before reduction",
    "pre_grad": "gradient before reduction",
    "unclipped": "gradient before clipping",
    "post_grad": "gradient at the optimizer",
    "comm": "collective's tensor",
    "param_origin": "weight before the update",
    "param_updated": "weight after the update",
    "exp_avg": "Adam's first moment",
    "exp_avg_sq": "Adam's second moment",
}
_OF_THE_MODEL = re.compile(r"(?:(\d+):)?\.(?=(?:grad_)?(?:in|out)put\b)")  # the outermost module's path is empty


def meaning(kind: str) -> str:
    """What a tensor of this kind is. The scope of a user's own monitor stays as it is."""
    return _MEANINGS.get(kind, kind)


def shown_name(name: str) -> str:
    """A metric's name, with "the model's input.0" for ".input.0"."""
    if (match := _OF_THE_MODEL.match(name)) is None:
        return name
    model = "the model" if match[1] is None else f"model {match[1]}"
    return f"{model}'s {name[match.end() :]}"
