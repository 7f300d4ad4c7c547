"""Packed gradients equal unpacked ones on every listed architecture, with default settings.

Run with DISTPACK_UPDATE_DOCS=1 to rewrite the table in docs/models.md.
"""

import os
import re

import pytest
from loading import unpacked
from support.jobs import ROOT, read_rows
from support.models import CAUSAL_ARCHITECTURES, MASKED_ARCHITECTURES, build_tiny_model

import distpack
from distpack import Collator, Loader, Masking

MAX_ERROR = 1e-4
PAGE = ROOT / "docs/models.md"


def measure_task(model, collator, output, task, reference_model=None):
    """Return the layout used, and the largest relative gradient error of the losses that apply."""
    masking = Masking(rate=0.4) if task == "masked" else None
    view = Loader(output, 2 if task == "preference" else 3, shuffle=False, masking=masking)[0]
    stored_rows = read_rows(output)[: len(view)]
    assert len(view.roster_rows) > len(view)
    outputs = model(**collator(view))
    if task == "preference":
        reference_logits = reference_model(**collator(view)).logits
        losses = [distpack.loss(view, outputs.logits, reference_logits=reference_logits)]
        expected = unpacked.compute_preference_loss(model, reference_model, stored_rows)
    else:
        losses = [distpack.loss(view, outputs.logits), outputs.loss]
        expected = (
            unpacked.compute_masked_loss(model, stored_rows, view.token_ids, view.mask_labels)
            if masking
            else unpacked.compute_causal_loss(model, stored_rows)
        )
    expected_gradient = unpacked.compute_gradient(model, expected)
    gradients = [unpacked.compute_gradient(model, loss) for loss in losses]
    errors = [unpacked.compute_relative_error(g, expected_gradient) for g in gradients]
    assert all(error < MAX_ERROR for error in errors), (task, errors)
    return collator.get_layout(view), max(errors)


@pytest.mark.parametrize("name", CAUSAL_ARCHITECTURES | MASKED_ARCHITECTURES)
def test_gradients_equal_unpacked_gradients_as_documented(packed, name):
    model = build_tiny_model(name)
    collator = Collator(model)
    if name in MASKED_ARCHITECTURES:
        results = [None, measure_task(model, collator, packed / "bert", "masked"), None]
    else:
        reference_model = build_tiny_model(name, seed=1).requires_grad_(False)
        results = [
            measure_task(model, collator, packed / "text", "causal"),
            None,
            measure_task(model, collator, packed / "shared", "preference", reference_model),
        ]
    cells = [f"`{result[0]}` {result[1]:.0e}" if result else "–" for result in results]
    line, text = f"| {' | '.join([name, *cells])} |", PAGE.read_text("utf-8")
    documented = re.search(rf"^\| {re.escape(name)} \|.*", text, re.M)
    assert documented, f"docs/models.md has no row for {name}"
    if os.environ.get("DISTPACK_UPDATE_DOCS"):
        PAGE.write_text(text.replace(documented[0], line), "utf-8")
    else:
        # Rounding errors vary between processors, so only the layouts must match exactly.
        assert re.sub(r" \de\S+", "", documented[0]) == re.sub(r" \de\S+", "", line)
