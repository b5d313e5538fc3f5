"""Whether more or less of a logged value is better, where its name settles that."""

import re

from shardpoint.format.manifest import Mode

_LOGGED = r"((val|valid|validation|test|eval|train|epoch)[_/])?(weighted_)?({})(_\d+)?"
_HIGHER = (
    "acc|accuracy|(binary|(sparse_)?(top_k_)?categorical)_accuracy|auc|precision|recall|f1|f1_score|fbeta_score|r2_score"
    "|iou|(binary_|mean_|one_hot_|one_hot_mean_)?io_u|(pearson|concordance)_correlation"
    "|sensitivity_at_specificity|specificity_at_sensitivity|precision_at_recall|recall_at_precision"
)
_LOWER = (
    r"([\w/]*[_/])?loss|mae|mse|rmse|mape|msle|(root_)?mean_(squared|absolute)_(percentage_|logarithmic_)?error"
    "|(binary|(sparse_)?categorical)_crossentropy|kl_divergence"
)


def known_mode(metric: object) -> Mode | None:
    """Gives the direction of a loss, or of a metric that has the very name of one of Keras's. It does not guess."""
    if re.fullmatch(_LOGGED.format(_LOWER), str(metric)):
        return "min"
    return "max" if re.fullmatch(_LOGGED.format(_HIGHER), str(metric)) else None
