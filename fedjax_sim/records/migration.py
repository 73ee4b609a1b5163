"""Brings an older config.json up to date, by writing down the defaults that its run had."""

import math
from collections.abc import Mapping
from typing import Any

# In format 1 every client optimizer had its data set's rate, which was 0.05 for all others.
_CLIENT_LRS = {
    "synthetic": 0.1,
    "shakespeare": 0.8,
    "sent140": 1.0,
    "celeba": 0.005,
    "reddit": 5.65,
    "adult": 0.1,
}


def migrated(config: Mapping[str, Any], preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a config.json of format 1, as format 2 would have recorded that run.

    "defaults" gets the value of each setting whose default has changed since. A command that
    leaves such a setting out gets that value when it resumes the run. Its entry "factories"
    has such values for the arguments of built-in methods.

    Args:
        config: The content of config.json.
        preprocessing: The content of preprocessing.json, which may be empty.
    """
    settings, defaults = dict(config["settings"]), _defaults_of_format_1(config, preprocessing)
    if defaults and settings.get("data") is None:  # which is how format 1 records data in memory
        settings["data"] = "<FederatedData>"
    if math.prod(config.get("examples", {}).get("shapes", {}).get("x", ())) >= 8 * 8:
        defaults["split_duplicates"] = True  # smaller inputs are never taken for pictures
    defaults["precision"] = "float32"
    config = {**config, "resolved": {**config.get("resolved", {}), "precision": "float32"}}
    defaults |= {"evaluate_by_batch": True, "master_weights": False, "track_variables": False}
    if settings.get("model") != "<Task>" and {":", "<"} & set(str(settings.get("model"))):
        defaults["trainable"] = "."  # a user's model may have LoRA layers, and all of it trained
    settings |= {name: value for name, value in defaults.items() if settings.get(name) is None}
    if config.get("resolved", {}).get("guarantee"):
        defaults["dp_seed"] = settings["seed"]
    defaults |= {
        "client_lr": _CLIENT_LRS.get(settings.get("dataset", ""), 0.05),
        "server_lr": 1.0,  # with any optimizer, unless the algorithm had a rate of its own
        "factories": {"fcfl": {"keep_feasible": False}},
    }
    return {**config, "settings": settings, "defaults": defaults}


def _defaults_of_format_1(config: Mapping[str, Any], fitted: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a user's own data."""
    task, examples = config.get("resolved", {}).get("task"), config.get("examples", {})
    is_custom, defaults = config["settings"].get("dataset") == "custom", dict[str, Any]()
    if is_custom:
        defaults |= {"id_columns": "none"}
        defaults |= dict.fromkeys(("standardize", "whiten", "standardize_targets"), False)
        if math.prod(examples.get("shapes", {}).get("y", ())) > 1:  # which may now be multilabel
            defaults["task"] = task
        if task == "binary" and examples.get("num_classes") == 2:
            defaults["positive_label"] = (fitted.get("label_names") or ("0", "1"))[1]
        if len(shape := examples.get("shapes", {}).get("x", ())) == 3 and shape[0] in (1, 3):
            defaults["channels_first"] = False
    if config["settings"].get("data") not in (None, "<FederatedData>"):
        defaults |= {"other_files": "skip", "literal_cells": True}
        if is_custom and task == "multiclass" and not fitted.get("label_names"):
            defaults["num_classes"] = examples.get("num_classes")  # some of which may not occur
    if fitted and fitted.get("tokenizer") is None:
        if task == "next_token":
            defaults |= {"padding_id": 0, "unknown_id": 1}
        if examples.get("dtypes", {}).get("x") == "uint8":
            if fitted.get("scale") is None:
                defaults["pixel_scale"] = "none"
            elif is_custom and fitted["scale"] == [1.0]:
                defaults["pixel_scale"] = "raw"
    return defaults
