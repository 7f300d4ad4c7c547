"""Reads the default roles of each tokenizer class from the installed `transformers`.

Run this file to update `distpack/tokenizer/class_defaults.json`.
"""

import inspect
import json
from pathlib import Path

from transformers.models.auto import tokenization_auto

TABLE_PATH = Path(__file__).parents[2] / "distpack/tokenizer/class_defaults.json"


def read_default_roles(class_name):
    try:
        tokenizer_class = tokenization_auto.tokenizer_class_from_name(class_name)
        parameters = inspect.signature(tokenizer_class.__init__).parameters
    except ImportError:  # the class requires a library that is not installed
        return {}
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if name.endswith("_token") and isinstance(parameter.default, str)
    }


def build_table():
    classes = {
        model_type: class_name.removesuffix("Fast")
        for model_type, class_name in tokenization_auto.TOKENIZER_MAPPING_NAMES.items()
        if class_name
    }
    roles = {name: read_default_roles(name) for name in sorted(set(classes.values()))}
    overriding_types = tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    return {
        "roles_by_class": {name: roles[name] for name in roles if roles[name]},
        "classes_by_model_type": {key: name for key, name in classes.items() if roles[name]},
        # For these, AutoTokenizer ignores the tokenizer_class of the files.
        "overriding_model_types": sorted(
            key for key, name in classes.items() if key in overriding_types or "Backend" in name
        ),
    }


if __name__ == "__main__":
    TABLE_PATH.write_text(json.dumps(build_table(), indent=1, ensure_ascii=False) + "\n")
