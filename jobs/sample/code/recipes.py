"""Scales a recipe whose ingredients are percentages of the flour."""

BREAD = {"flour": 100, "water": 68, "salt": 2, "yeast": 1}


def scale_recipe(percentages: dict[str, int], total_grams: int) -> dict[str, int]:
    total = sum(percentages.values())
    return {name: round(total_grams * value / total) for name, value in percentages.items()}
