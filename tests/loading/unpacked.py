"""The reference for every test of training: stored rows, run one sequence at a time.

It reads plain lists and uses nothing from distpack.
"""

from itertools import accumulate, pairwise

import torch
from torch.nn.functional import cross_entropy


def iter_spans(row):
    return (slice(*bounds) for bounds in pairwise(accumulate(row["seq_lengths"], initial=0)))


def sum_log_probs(model, token_ids, labels):
    logits = model(input_ids=torch.tensor([token_ids]), use_cache=False).logits
    logits = logits[0, -len(token_ids) : -1]  # prompt tuning prepends virtual tokens
    return -cross_entropy(logits, torch.tensor(labels[1:], dtype=torch.int64), reduction="sum")


def compute_causal_loss(model, rows, source_weights=(1, 1)):
    total = token_count = 0
    for row in rows:
        for span, source in zip(iter_spans(row), row["seq_source"]):
            labels = row.get("labels", row["input_ids"])[span]
            total -= source_weights[source] * sum_log_probs(model, row["input_ids"][span], labels)
            token_count += sum(label >= 0 for label in labels[1:])
    return total / token_count


def score_answers(model, rows):
    """Return a tensor of answer log-probabilities for each record."""
    scores = []
    for row in rows:
        for span in iter_spans(row):
            tokens = list(zip(*(row[name][span] for name in ("input_ids", "labels", "branch_ids"))))
            answers = []
            for branch_id in range(max(row["branch_ids"][span]) + 1):
                token_ids, labels, _ = zip(*(t for t in tokens if t[2] in (-1, branch_id)))
                answers.append(sum_log_probs(model, token_ids, labels))
            scores.append(torch.stack(answers))
    return scores


def compute_preference_loss(model, reference_model, rows, beta=0.1):
    scores = score_answers(model, rows)
    if reference_model is not None:
        with torch.no_grad():
            reference_scores = score_answers(reference_model, rows)
        scores = [score - reference for score, reference in zip(scores, reference_scores)]
    return torch.stack([cross_entropy(beta * s, torch.tensor(0)) for s in scores]).mean()


def compute_masked_loss(model, rows, masked_ids, labels):
    """`masked_ids` and `labels` are padded arrays with one row for each of `rows`."""
    total = 0
    for index, row in enumerate(rows):
        for span in iter_spans(row):
            logits = model(input_ids=torch.tensor(masked_ids[None, index, span])).logits[0]
            total += cross_entropy(logits, torch.tensor(labels[index, span]), reduction="sum")
    return total / (labels >= 0).sum()


def compute_gradient(model, loss):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.ravel() for gradient in gradients])


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
