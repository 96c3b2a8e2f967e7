import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import naive
from redomain.engine.selection import build_selection_rule
from redomain.engine.validation import ValidationResult


def run_selection(rule, results, steps_per_segment=3):
    """Return the selected step range and weight, and the step count. Step s has weight s²."""
    model, selection, step = nn.Linear(1, 1), build_selection_rule(rule, 1.3), 0
    for result in results:
        for _ in range(steps_per_segment):
            step += 1
            nn.init.constant_(model.weight, step**2)
            selection.after_step(model)
        selection.after_validation(model, step, result)
        if selection.finished:
            break
    return selection.apply(model), model.weight.item(), step


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([1, 1.05, 1.1, 1.2, 1.5, 2, 4, 8]), min_size=1, max_size=30))
@example([9, 8, 7, 6, 5])  # averaging never starts
@example([1.2, 1.15, 1.1, 1.05, 1.02, 1, 1, 1])  # extends back at most 3 segments
@example([1, 1, 1, 9, 9, 9, 9, 9, 1, 9, 9, 9, 9, 9, 9, 1])  # stops at 6 high losses, not 5
def test_swad_averages_all_steps_in_window(losses):
    first, last, trained_segment_count = naive.find_swad_window(losses, 1.3)
    window, weight, steps = run_selection("swad", [ValidationResult(loss, 0) for loss in losses])
    assert (window, steps) == ((3 * first + 1, 3 * last + 3), 3 * trained_segment_count)
    expected = torch.arange(window[0], window[1] + 1.0).square().mean().item()
    assert weight == pytest.approx(expected)


def test_swad_window_on_worked_example():
    losses = [5, 1.2, 1, 1.1, 1.1, 2, 1.3, 2, 2, 2, 2, 2, 2, 1]
    window, _, steps = run_selection("swad", [ValidationResult(loss, 0) for loss in losses], 1)
    assert (window, steps) == ((2, 7), 13)


@pytest.mark.parametrize(("rule", "step"), [("best", 6), ("last", 12)])
def test_best_and_last_rules_select_expected_step(rule, step):
    results = [ValidationResult(1, accuracy) for accuracy in (50, 80, 80, 60)]
    assert run_selection(rule, results) == ((step, step), step**2, 12)
